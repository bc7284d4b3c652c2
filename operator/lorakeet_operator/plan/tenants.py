"""Decides which list of tenants is in force, and which API keys each of them has."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lorakeet.common import sources
from lorakeet.common.tenants import Limits, Tenancy, Tenant, stored_key_digest
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.resources.deployment import DeploymentSpec
from lorakeet_operator.resources.tenant import TenantSpec

MAX_KEYS = 5000
"""Of all tenants together. Each takes about 36 bytes of the catalog."""

KeySecrets = Mapping[str, Mapping[str, bytes] | None]
"""The data of each Secret of API keys, by its name. None for one that does not exist."""

_FULL_ACCESS = ""
"""Stands for `spec.apiKeysSecretRef` among tenants' names, as in `Tenancy.key_owners`."""


@dataclass(frozen=True)
class TenantPlan:
    """The default is a deployment without tenants."""

    accepted: list[TenantSpec] | None = None
    """The spec's list or, while that is invalid, the last good one."""
    tenancy: Tenancy | None = field(default=None, repr=False)
    problem: Cause | None = None

    @cached_property
    def by_namespace(self) -> dict[str, TenantSpec]:
        return {namespace: tenant for tenant in self.accepted or () for namespace in tenant.namespaces}


def key_secret_names(spec: DeploymentSpec, last_good: Sequence[TenantSpec] | None) -> set[str]:
    """The Secrets that `plan_tenants` reads."""
    if spec.tenants is None:
        return set()
    return {name for tenants in (spec.tenants, last_good or ()) for name in _secrets(spec, tenants).values()}


def plan_tenants(spec: DeploymentSpec, last: TenantPlan, secrets: KeySecrets) -> TenantPlan:
    """Keys are read afresh even while the list is refused, so that one can always be withdrawn."""
    if spec.tenants is None:
        return TenantPlan()
    accepted, last_good = spec.tenants, last.accepted or []
    keys = _Keys(_secrets(spec, accepted), secrets)
    mistake = _first_mistake(accepted)
    if not mistake and keys.shared:
        # A key that came to be shared by an edit to a Secret must not hold back the withdrawal of a grant.
        brought_by_the_list = keys.shared.keys() - _Keys(_secrets(spec, last_good), secrets).shared.keys()
        mistake = keys.describe_shared(min(brought_by_the_list)) if brought_by_the_list else None
    if mistake:
        accepted, keys = last_good, _Keys(_secrets(spec, last_good), secrets)
        meanwhile = "The last good list stays in force." if last_good else "Until then no tenant is let in."
        problem: Cause | None = Cause("InvalidTenants", f"{mistake} {meanwhile}")
    else:
        problem = keys.problem()
    digests = keys.by_owner(last.tenancy.key_owners() if last.tenancy else {})
    tenancy = Tenancy(
        tenants=[_tenant(one, digests[one.name]) for one in accepted],
        full_access=digests[_FULL_ACCESS] if spec.api_keys_secret_ref else None,
    )
    return TenantPlan(accepted, tenancy, problem)


def reach_problem(unread: Mapping[str, str], outdated_pods: Sequence[str]) -> Cause | None:
    """Why a valid list does not hold everywhere. `unread` says why a granted namespace is not watched."""
    if outdated_pods:
        return Cause(
            "TenantsNotEnforced",
            f"Pod {outdated_pods[0]} is of a release without tenants: it gets none of their adapters, and "
            "without spec.apiKeysSecretRef it serves the base model to anyone. "
            "Wait for the roll, or write a newer spec.image.",
        )
    if unread:
        namespace = min(unread)
        return Cause("NamespaceNotWatched", f"Adapters in {namespace} are not seen: {unread[namespace]}")
    return None


def _first_mistake(tenants: Sequence[TenantSpec]) -> str | None:
    """What the CRD's schema cannot check."""
    owners: dict[str, str] = {}
    for tenant in tenants:
        for namespace in tenant.namespaces:
            if (owner := owners.setdefault(namespace, tenant.name)) != tenant.name:
                return (
                    f"Tenants {owner} and {tenant.name} both list the namespace {namespace}. "
                    "Give it to one of them."
                )
        for index, prefix in enumerate(tenant.sources):
            try:
                sources.prefix_segments(prefix)
            except sources.InvalidSourceError as error:
                return f"Tenant {tenant.name}, sources[{index}]: {error}."
    return None


def _secrets(spec: DeploymentSpec, tenants: Iterable[TenantSpec]) -> dict[str, str]:
    """The name of each owner's Secret."""
    references = {_FULL_ACCESS: spec.api_keys_secret_ref} | {t.name: t.api_keys_secret_ref for t in tenants}
    return {owner: reference.name for owner, reference in references.items() if reference}


def _tenant(spec: TenantSpec, digests: list[str]) -> Tenant:
    limits = Limits(
        concurrent_requests=spec.limits.concurrent_requests, tokens_per_minute=spec.limits.tokens_per_minute
    )
    return Tenant(
        name=spec.name, key_digests=digests, sources=spec.sources, weight=spec.weight, limits=limits
    )


class _Keys:
    """Who claims each key, and what is wrong with the Secrets. No message quotes a key."""

    def __init__(self, secret_names: Mapping[str, str], secrets: KeySecrets) -> None:
        self._claims: dict[str, dict[str, str]] = defaultdict(dict)
        """By digest and then by owner: where the key stands."""
        self._faults: list[Cause] = []
        # The smallest first, so that it is the largest that passes MAX_KEYS.
        for owner, name in sorted(secret_names.items(), key=lambda pair: len(secrets[pair[1]] or ())):
            self._read(owner, name, secrets[name])
        self.shared = {digest: claims for digest, claims in self._claims.items() if len(claims) > 1}

    def by_owner(self, last_owners: Mapping[str, str]) -> defaultdict[str, list[str]]:
        """A shared key stays with the owner that had it alone. If there is none, it opens nothing."""
        digests = defaultdict(list)
        for digest, claims in sorted(self._claims.items()):
            for owner in claims:
                if len(claims) == 1 or last_owners.get(digest) == owner:
                    digests[owner].append(digest)
        return digests

    def describe_shared(self, digest: str) -> str:
        first, second, *_ = (f"{_title(owner)} ({place})" for owner, place in self.shared[digest].items())
        return f"One API key belongs to both {first} and {second}. Give each a key of its own."

    def problem(self) -> Cause | None:
        if self.shared:
            meanwhile = "Until then it counts only for the one that had it first, if any did."
            return Cause("SharedApiKey", f"{self.describe_shared(min(self.shared))} {meanwhile}")
        return next(iter(self._faults), None)

    def _read(self, owner: str, name: str, data: Mapping[str, bytes] | None) -> None:
        whose = f"Secret {name}, of {_title(owner)},"
        if data is None:
            self._faults.append(Cause("ApiKeysNotFound", f"{whose} does not exist. Create it."))
        elif len(self._claims) + len(data) > MAX_KEYS:
            message = f"{whose} is not used: a deployment has at most {MAX_KEYS} API keys. Remove some."
            self._faults.append(Cause("InvalidApiKeys", message))
        else:
            for key, value in sorted(data.items()):
                if digest := stored_key_digest(value):
                    self._claims[digest][owner] = f"Secret {name}, value {key}"
                else:
                    message = f"{whose} has a value {key} that is not used. Write one API key, in UTF-8."
                    self._faults.append(Cause("InvalidApiKeys", message))


def _title(owner: str) -> str:
    return f"tenant {owner}" if owner else "spec.apiKeysSecretRef"
