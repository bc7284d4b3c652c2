"""InferenceDeployment: one base model on some pods. Docstrings become the CRD's descriptions."""

from typing import Literal

from pydantic import ConfigDict, Field

from lorakeet_operator.resources import names
from lorakeet_operator.resources.fields import (
    Bytes,
    Conditions,
    Cores,
    Count,
    ExtendedResource,
    Metadata,
    Model,
    Name,
    Opaque,
    Reference,
    ServedName,
    Source,
    rules,
)
from lorakeet_operator.resources.tenant import Tenants


class BaseModelSpec(Model):
    source: Source
    """`hf://ORG/REPO[@REVISION][/FOLDER]`, `oci://REGISTRY/REPOSITORY[:TAG][@sha256:DIGEST][/FOLDER]`,
    `s3://BUCKET/PREFIX`, `gs://BUCKET/PREFIX`, `az://CONTAINER/PREFIX` or `pvc://CLAIM/PATH`. It is pinned to
    what the first pod finds there."""
    secret_ref: Reference | None = None
    """A Secret with the source's credentials."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the activations, the adapters, and the weights that are not quantized."""
    quantization: Literal["fp8"] | None = None
    """Quantizes a 16-bit checkpoint as it loads. A checkpoint that is already quantized needs no setting."""
    max_length: int | None = Field(default=None, ge=1)
    """The most tokens in a prompt and its answer. Default: the model's own limit."""
    served_names: list[ServedName] = Field(default=[], max_length=16)
    """Names that the base model answers to, besides `metadata.name`."""
    cache_claim: Name | None = None
    """A PersistentVolumeClaim that keeps the model's download across pods."""


class CaBundle(Model):
    kind: Literal["ConfigMap", "Secret"] = "ConfigMap"
    """The kind of object that holds it."""
    name: Name
    """Its name, in the same namespace."""
    key: str = Field(default="ca.crt", max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")
    """The key whose value is the certificates, in PEM."""


class Engine(Model):
    gpu_memory_utilization: float | None = Field(default=None, ge=0.01, le=1)
    """The share of each GPU's memory to use. Default: the server's."""
    max_sequences: int | None = Field(default=None, ge=1)
    """The most requests in one batch. Default: the server's."""
    kv_cache_dtype: Literal["auto", "fp8"] | None = None
    """`fp8` halves a 16-bit KV cache. Default: `auto`, which is `model.dtype`."""
    extra_args: list[str] = Field(default=[], max_length=128)
    """More arguments for `lorakeet serve`, passed as they are written."""


class AdapterStorage(Model):
    claims: list[Name] = Field(default=[], max_length=32)
    """The PersistentVolumeClaims that adapters' `pvc://` sources may name, besides the model's own.
    A change rolls the pods."""
    device_memory: Bytes | None = None
    """GPU memory for adapters, on each rank. Default: derived by the server."""
    host_memory: Bytes | None = None
    """Host memory for adapters, in each pod. Default: derived by the server."""
    disk: Bytes | None = None
    """Disk for adapters, in each pod. Default: derived by the server."""


class Autoscaling(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("self.minReplicas <= self.maxReplicas", "write a minReplicas that is at most maxReplicas")
        )
    )

    min_replicas: Count = 1
    """The fewest pods. At 0 the gateway holds requests while a pod starts."""
    max_replicas: int = Field(ge=1, le=1000)
    """The most pods."""
    target_requests: int = Field(default=32, ge=1)
    """Running and waiting requests for each pod."""
    scale_up_seconds: int = Field(default=10, ge=0, le=3600)
    """How long more pods must be wanted before they are added. The first pod never waits."""
    scale_down_seconds: int = Field(default=300, ge=1, le=86400)
    """How long fewer pods must be enough before any is removed."""


class EndpointPicker(Model):
    name: Name
    """The picker's Service, in the same namespace."""
    port: int = Field(default=9002, ge=1, le=65535)
    """That Service's port."""
    failure_mode: Literal["FailOpen", "FailClose"] = "FailOpen"
    """What a Gateway does without the picker. Any pod answers rightly, so it may fail open."""


class Gateway(Model):
    replicas: int = Field(default=2, ge=1, le=100)
    """The number of gateway pods."""
    hold_seconds: int = Field(default=600, ge=1, le=3600)
    """How long a request may wait for a server pod."""
    pod_template: Opaque = Field(default={})
    """Laid over the gateway's pod template, as `spec.podTemplate` is over the server's. The container is
    `gateway`."""


class Routing(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "(has(self.mode) && self.mode == 'InferencePool') == has(self.endpointPicker)",
                "write endpointPicker with mode InferencePool, and with no other mode",
            )
        )
    )

    mode: Literal["Gateway", "Service", "InferencePool"] = "Gateway"
    """`Gateway` puts the adapter-aware gateway behind `status.url`. With `Service` the URL leads straight
    to the pods. `InferencePool` is `Service` and a pool for Gateway API."""
    gateway: Gateway = Gateway()
    """Settings of mode `Gateway`."""
    endpoint_picker: EndpointPicker | None = None
    """The pool's endpoint picker, which you run."""


class NetworkPolicy(Model):
    callers: list[Opaque] = Field(default=[], alias="from", max_length=64)
    """Who may call the pods, as a NetworkPolicy's `from` lists them. Empty: every pod of the namespace,
    and of its tenants' namespaces. The operator and the deployment's own pods always may."""


_CORES = "quantity(string(self.{}))"


class DeploymentSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!(has(self.replicas) && has(self.autoscaling))",
                "write replicas or autoscaling, not both: with autoscaling the operator sets the count",
            ),
            (
                "self.gpus == 0 || !has(self.tensorParallel) || self.tensorParallel == self.gpus",
                "each rank takes one GPU: write a tensorParallel equal to gpus, or leave it out",
            ),
            (
                "!has(self.cpuRequest) || !has(self.cpu) || "
                f"{_CORES.format('cpuRequest')}.compareTo({_CORES.format('cpu')}) <= 0",
                "write a cpuRequest that is at most cpu",
            ),
            (
                "!has(self.autoscaling) || self.autoscaling.minReplicas > 0 || "
                "self.routing.mode == 'Gateway'",
                "only the gateway can wake a pod: write routing.mode Gateway, or a minReplicas of 1",
            ),
        )
    )

    model: BaseModelSpec
    """The base model."""
    replicas: Count | None = None
    """The number of server pods; 1 when absent. Set it if an HPA or KEDA is to change it."""
    autoscaling: Autoscaling | None = None
    """Lets the operator set the number of pods, in place of `replicas`."""
    gpus: int = Field(default=1, ge=0, le=64)
    """GPUs for each pod. 0 serves on CPU."""
    tensor_parallel: int | None = Field(default=None, ge=1, le=64)
    """The ranks that share the model in each pod. Default: `gpus`, or 1."""
    cpu: Cores | None = None
    """Each pod's CPU limit and request; quote a fraction, as in `"1.5"`.
    Default: two cores for each rank, and one more with GPUs."""
    cpu_request: Cores | None = None
    """A CPU request below the limit."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Compute threads for each rank. Default: derived from the CPU limit."""
    memory: Bytes | None = None
    """Each pod's memory limit and request. Adapters in host memory and shared memory count against it.
    Default: no limit, and a request of 1Gi for each rank (2Gi on a GPU) plus `adapters.hostMemory`."""
    ephemeral_storage: Bytes | None = None
    """Each pod's request for its node's disk, which holds `adapters.disk` and, without a `cacheClaim`, the
    model's download."""
    gpu_resource: ExtendedResource = "nvidia.com/gpu"
    """The extended resource that stands for one GPU."""
    image: str | None = Field(default=None, min_length=1, max_length=1024)
    """The server's image. Default: the chart's, for CUDA or for CPU."""
    engine: Engine = Engine()
    """Settings of the engine."""
    adapters: AdapterStorage = AdapterStorage()
    """Where adapters come from, and the room that they get."""
    ca_bundle: CaBundle | None = None
    """Certificate authorities that every source is trusted with, besides the system's."""
    api_keys_secret_ref: Reference | None = None
    """A Secret each of whose values is an API key that reaches every adapter. Without it or `tenants`,
    inference needs no key."""
    tenants: Tenants | None = None
    """The teams that share the deployment. If present, even as `[]`, every request needs a key. An edit
    restarts no pod."""
    routing: Routing = Routing()
    """How requests reach the pods."""
    network_policy: NetworkPolicy | None = None
    """If present, even as `{}`, a NetworkPolicy limits who can reach the pods."""
    update_strategy: Literal["Auto", "Surge", "Replace"] = "Auto"
    """`Surge` starts a new pod before it ends an old one. `Replace` ends one first. `Auto` surges, and
    replaces when the new pod needs an old one's room."""
    on_incompatible_adapters: Literal["Block", "Proceed"] = "Block"
    """What a change of base model does if a served adapter does not fit the new one, or cannot be checked.
    `Block` keeps the old pods. `Proceed` rolls, and those adapters stop being served."""
    drain_seconds: int = Field(default=120, ge=0, le=3600)
    """How long a pod that is ending may go on with its requests."""
    pod_template: Opaque = Field(default={})
    """Laid over the server's pod template: tolerations, a service account, sidecars. Lists of named items
    merge by name, and others are replaced. The container is `server`. The selector's labels stay."""

    @property
    def ranks(self) -> int:
        return self.tensor_parallel or self.gpus or 1

    @property
    def max_replicas(self) -> int:
        if self.autoscaling:
            return self.autoscaling.max_replicas
        return 1 if self.replicas is None else self.replicas


class CpuStatus(Model):
    limit: str
    """Each pod's CPU limit."""
    threads_per_rank: int
    """The compute threads that follow from it."""


class DeploymentStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that this status speaks of."""
    url: str | None = None
    """The OpenAI-compatible endpoint, without `/v1`."""
    desired_replicas: int | None = None
    """The number of server pods that `replicas` or `autoscaling` asks for."""
    replicas: int | None = None
    """Server pods that exist and are not ending."""
    ready_replicas: int | None = None
    """Server pods that take requests."""
    selector: str | None = None
    """The label selector of the server pods, for the scale subresource."""
    model_revision: str | None = None
    """The revision that the base model is pinned to."""
    cpu: CpuStatus | None = None
    """The CPU budget of each pod."""
    conditions: Conditions = Field(default=[])
    """`Ready`, `Progressing` and `CPUThrottled`. Where they apply, also `TenantsAccepted`, `Reconciling` and
    `Stalled`."""


class InferenceDeployment(Model):
    """Pods that serve one base model and its adapters behind one OpenAI-compatible URL."""

    metadata: Metadata
    spec: DeploymentSpec
    status: DeploymentStatus = DeploymentStatus()

    @property
    def base_names(self) -> list[str]:
        return list(dict.fromkeys([self.metadata.name, *self.spec.model.served_names]))

    @property
    def base_key(self) -> str:
        """Changes whenever the base model's source must be resolved anew."""
        return f"model-{names.digest(self.spec.model.source, self.metadata.refresh)}"
