"""The pod that runs `lorakeet serve`."""

from kubernetes.utils import parse_quantity

from lorakeet.common import sources
from lorakeet_operator.render import cpu, metadata, pod
from lorakeet_operator.render.merge import merge
from lorakeet_operator.render.secrets import CATALOG_KEY
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import DeploymentSpec, InferenceDeployment
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.settings import Settings

START_SECONDS = 3600
"""How long a pod may take to download and load its model."""

_CACHE = "/var/cache/lorakeet"
_CA = "/etc/lorakeet/ca"
_CLAIMS = "/mnt/lorakeet/claims"


def claims(spec: DeploymentSpec) -> list[str]:
    """The claims that pods mount, and that sources may therefore name."""
    model = sources.parse(spec.model.source)
    return sorted({*spec.adapters.claims, *([model.claim] if isinstance(model, sources.Claim) else [])})


def server_template(deployment: InferenceDeployment, settings: Settings) -> tuple[Json, cpu.Cpu]:
    spec = deployment.spec
    mounts = _mounts(deployment)
    default_image = settings.server_image_cuda if spec.gpus else settings.server_image_cpu
    container = {
        "image": spec.image or default_image,
        "command": ["lorakeet", "serve"],
        "args": _arguments(deployment, {mount.name: mount.path for mount in mounts}),
        "env": _environment(deployment),
        "ports": [{"name": "http", "containerPort": names.PORT}],
        "resources": _resources(spec),
        "startupProbe": pod.probe("/health", "http", period=1, failures=START_SECONDS, timeout=2),
        "readinessProbe": pod.probe("/ready", "http", period=2, failures=3, timeout=2),
        "livenessProbe": pod.probe("/health", "http", period=10, failures=6, timeout=5),
    }
    template = pod.template(deployment, settings, "server", container, mounts, names.PORT)
    if spec.model.cache_claim:
        # A new volume belongs to root. OpenShift refuses a fixed group, so no other pod gets one.
        group = {"fsGroup": 65532, "fsGroupChangePolicy": "OnRootMismatch"}
        template["spec"]["securityContext"] |= group
    fixed = {
        "labels": metadata.selector(deployment, "server"),
        "annotations": {names.BASE_ANNOTATION: deployment.base_key},
    }
    template = pod.apply_overrides(template, spec.pod_template, "spec.podTemplate", fixed)
    containers = template["spec"]["containers"]
    resolved = cpu.resolve_cpu(spec, containers[0])
    containers[0] = cpu.with_cpu(containers[0], resolved)
    resources = containers[0]["resources"]
    if "memory" not in resources["limits"]:
        # A pod that requests no memory is the first to be evicted.
        usual = spec.ranks * (2 if spec.gpus else 1) * 2**30 + (_bytes(spec.adapters.host_memory) or 0)
        resources["requests"].setdefault("memory", f"{usual >> 20}Mi")
    return template, resolved


def with_claim(template: Json, claim: str) -> Json:
    """A server's template that also mounts this claim."""
    volumes = template["spec"]["volumes"]
    if any(one.get("persistentVolumeClaim", {}).get("claimName") == claim for one in volumes):
        return template
    mount = _claim_mount(claim)
    server = {"name": "server", "volumeMounts": [mount.in_container]}
    return dict(
        merge(template, {"spec": {"containers": [server], "volumes": [mount.in_pod]}}, "the old template")
    )


def _claim_mount(claim: str) -> pod.Mount:
    volume = {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
    return pod.Mount(f"claim-{names.digest(claim)}", f"{_CLAIMS}/{claim}", volume)


def _mounts(deployment: InferenceDeployment) -> list[pod.Mount]:
    spec = deployment.spec
    mounts = [
        pod.secret_mount("catalog", names.catalog_secret(deployment.metadata.name), CATALOG_KEY),
        pod.Mount("cache", _CACHE, {"emptyDir": {}}, read_only=False),
        # A container's own /dev/shm holds 64 MiB, which is too little for NCCL.
        pod.Mount("shared-memory", "/dev/shm", {"emptyDir": {"medium": "Memory"}}, read_only=False),
    ]
    if spec.model.secret_ref:
        mounts.append(pod.secret_mount("model-credentials", spec.model.secret_ref.name))
    if spec.api_keys_secret_ref:
        mounts.append(pod.secret_mount("api-keys", spec.api_keys_secret_ref.name))
    if bundle := spec.ca_bundle:
        items = {"items": [{"key": bundle.key, "path": sources.CA_KEY}]}
        kind, name = ("secret", "secretName") if bundle.kind == "Secret" else ("configMap", "name")
        mounts.append(pod.Mount("ca-bundle", _CA, {kind: {name: bundle.name} | items}))
    cache = spec.model.cache_claim
    mounts += [_claim_mount(claim) for claim in claims(spec) if claim != cache]
    if cache:
        # A pod that mounts one claim as two volumes never starts, so this mount also serves `pvc://` sources.
        volume = {"persistentVolumeClaim": {"claimName": cache}}
        mounts.append(pod.Mount("model-cache", f"{_CLAIMS}/{cache}", volume, read_only=False))
    return mounts


def _arguments(deployment: InferenceDeployment, paths: dict[str, str]) -> list[str]:
    spec = deployment.spec
    flags = {
        "model": spec.model.source,
        "port": names.PORT,
        "device": "cuda" if spec.gpus else "cpu",
        "dtype": spec.model.dtype,
        "quantization": spec.model.quantization,
        "max-model-len": spec.model.max_length,
        "tensor-parallel-size": spec.ranks,
        "threads": spec.threads,
        "gpu-memory-utilization": spec.engine.gpu_memory_utilization,
        "max-num-seqs": spec.engine.max_sequences,
        "kv-cache-dtype": spec.engine.kv_cache_dtype,
        "adapter-device-memory": _bytes(spec.adapters.device_memory),
        "adapter-host-memory": _bytes(spec.adapters.host_memory),
        "adapter-disk": _bytes(spec.adapters.disk),
        "drain-seconds": spec.drain_seconds,
        "cache-dir": _CACHE,
        "model-cache-dir": spec.model.cache_claim and f"{paths['model-cache']}/lorakeet-models",
        "claims-dir": _CLAIMS,
        "catalog": f"{paths['catalog']}/{CATALOG_KEY}",
        "admin-token-file": pod.TOKEN_FILE,
        "model-credentials-dir": paths.get("model-credentials"),
        "api-keys-dir": paths.get("api-keys"),
    }
    given = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    # The list of names ends at the next flag, so it cannot swallow an extra argument.
    arguments = ["--served-model-name", *deployment.base_names, *given, *spec.engine.extra_args]
    return [pod.escape_variables(argument) for argument in arguments]


def _environment(deployment: InferenceDeployment) -> list[Json]:
    # The pin is known only after a pod has run. A secretKeyRef is read at each container start, so writing
    # the pin does not change the pod template or cause a rollout.
    pin = {
        "name": names.catalog_secret(deployment.metadata.name),
        "key": deployment.base_key,
        "optional": True,
    }
    trusted = {"name": "LORAKEET_CA_BUNDLE", "value": f"{_CA}/{sources.CA_KEY}"}
    return [
        {"name": "HOME", "value": _CACHE},
        {"name": "LORAKEET_POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "LORAKEET_MODEL_PIN", "valueFrom": {"secretKeyRef": pin}},
        *([trusted] if deployment.spec.ca_bundle else []),
    ]


def _resources(spec: DeploymentSpec) -> Json:
    wanted = {"memory": spec.memory, spec.gpu_resource: spec.gpus}
    limits = {resource: str(amount) for resource, amount in wanted.items() if amount}
    # Their requests are left out: Kubernetes defaults them to the limits, `podTemplate`'s too.
    requests = {"ephemeral-storage": spec.ephemeral_storage} if spec.ephemeral_storage else {}
    return {"limits": limits, "requests": requests}


def _bytes(quantity: str | None) -> int | None:
    return None if quantity is None else int(parse_quantity(quantity))
