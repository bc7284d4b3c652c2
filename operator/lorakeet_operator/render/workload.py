"""Everything that a resource's spec turns into, apart from its Secrets."""

from collections.abc import Collection
from dataclasses import dataclass

from yarl import URL

from lorakeet_operator import kinds
from lorakeet_operator.render import metadata
from lorakeet_operator.render.cpu import Cpu
from lorakeet_operator.render.gateway import gateway_template
from lorakeet_operator.render.merge import check_depth
from lorakeet_operator.render.server import START_SECONDS, server_template
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import EndpointPicker, InferenceDeployment, NetworkPolicy
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.settings import Settings

_NAMESPACE_LABEL = "kubernetes.io/metadata.name"


@dataclass(frozen=True)
class WorkloadState:
    """What the objects depend on besides the spec."""

    replicas: int
    replace: bool = False
    """Allow one unavailable pod, so that an old pod is deleted before its replacement is ready."""
    gateway_ready: bool = False
    pods_ip: str | None = None
    """The cluster IP of the Service through which gateways find server pods, once it has one."""
    tenant_namespaces: Collection[str] = ()
    held_template: Json | None = None
    """The servers' pod template, in place of the spec's, while a change of base may not go on."""


@dataclass(frozen=True)
class Workload:
    objects: list[Json]
    cpu: Cpu


def url(deployment: InferenceDeployment) -> str:
    return f"http://{deployment.metadata.name}.{deployment.metadata.namespace}.svc:{names.PORT}"


def address_url(cluster_ip: str) -> str:
    return str(URL.build(scheme="http", host=cluster_ip, port=names.PORT))


def render(deployment: InferenceDeployment, settings: Settings, state: WorkloadState) -> Workload:
    name, spec = deployment.metadata.name, deployment.spec
    template, cpu = server_template(deployment, settings)
    with_gateway = spec.routing.mode == "Gateway"
    # Any server pod can serve any adapter, so the Service selects servers while no gateway is ready.
    objects = [_service(deployment, name, "gateway" if with_gateway and state.gateway_ready else "server")]
    if spec.network_policy:
        objects.append(_network_policy(deployment, spec.network_policy, settings, state.tenant_namespaces))
    objects += _pods(
        deployment, name, "server", state.held_template or template, state.replicas, state.replace
    )
    if with_gateway:
        objects.append(_service(deployment, names.pods_service(name), "server"))
    if with_gateway and state.pods_ip:
        template = gateway_template(deployment, settings, address_url(state.pods_ip))
        objects += _pods(deployment, names.gateway(name), "gateway", template, spec.routing.gateway.replicas)
    if spec.routing.endpoint_picker:
        objects.append(_inference_pool(deployment, spec.routing.endpoint_picker))
    return Workload(objects, cpu)


def _pods(
    deployment: InferenceDeployment,
    name: str,
    component: names.Component,
    template: Json,
    replicas: int,
    replace: bool = False,
) -> list[Json]:
    own = metadata.selector(deployment, component)
    surge = 0 if component == "server" and deployment.spec.update_strategy == "Replace" else 1
    pods = {
        "replicas": replicas,
        "selector": {"matchLabels": own},
        "template": template,
        "strategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": int(replace or not surge)}},
        "progressDeadlineSeconds": START_SECONDS,
        "revisionHistoryLimit": 2,
    }
    budget = {
        "selector": {"matchLabels": own},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return [
        metadata.owned(deployment, kinds.DEPLOYMENT, name, own) | {"spec": pods},
        metadata.owned(deployment, kinds.DISRUPTION_BUDGET, name, own) | {"spec": budget},
    ]


def _service(deployment: InferenceDeployment, name: str, component: names.Component) -> Json:
    spec = {
        "selector": metadata.selector(deployment, component),
        "ports": [{"name": "http", "port": names.PORT, "targetPort": names.PORT}],
    }
    return metadata.owned(deployment, kinds.SERVICE, name) | {"spec": spec}


def _network_policy(
    deployment: InferenceDeployment,
    policy: NetworkPolicy,
    settings: Settings,
    tenant_namespaces: Collection[str],
) -> Json:
    check_depth(policy.callers, "spec.networkPolicy.from")
    own = {"matchLabels": {names.DEPLOYMENT_LABEL: deployment.metadata.name}}
    operator = {
        "namespaceSelector": {"matchLabels": {_NAMESPACE_LABEL: settings.operator_namespace}},
        "podSelector": {
            "matchLabels": {"app.kubernetes.io/name": "lorakeet", names.COMPONENT_LABEL: "operator"}
        },
    }
    usual: list[Json] = [{"podSelector": {}}]
    if tenant_namespaces:
        granted = {"key": _NAMESPACE_LABEL, "operator": "In", "values": sorted(tenant_namespaces)}
        usual.append({"namespaceSelector": {"matchExpressions": [granted]}})
    rule = {
        "from": [{"podSelector": own}, operator, *(policy.callers or usual)],
        "ports": [{"port": names.PORT}, {"port": names.PRIVATE_PORT}],
    }
    spec = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": [rule]}
    return metadata.owned(deployment, kinds.NETWORK_POLICY, deployment.metadata.name) | {"spec": spec}


def _inference_pool(deployment: InferenceDeployment, picker: EndpointPicker) -> Json:
    spec = {
        "selector": {"matchLabels": metadata.selector(deployment, "server")},
        "targetPorts": [{"number": names.PORT}],
        "endpointPickerRef": {
            "name": picker.name,
            "port": {"number": picker.port},
            "failureMode": picker.failure_mode,
        },
    }
    return metadata.owned(deployment, kinds.INFERENCE_POOL, deployment.metadata.name) | {"spec": spec}
