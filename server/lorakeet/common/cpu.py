"""The one CPU budget: from a limit in cores to the size of every thread pool.

The operator applies it to a pod's limit, and the server to its own cgroup. Libraries size their pools
by the node's cores unless a variable says otherwise, and most read that variable once, at import.
"""

from collections.abc import Mapping
from dataclasses import dataclass

DERIVED = "LORAKEET_DERIVED_POOLS"
"""Lists, as NAME=VALUE, the variables that a budget set. Any other value is a user's, and is kept."""

MAX_THREADS = 32
MAX_FRONT_END_THREADS = 4

# In torch MKL_NUM_THREADS overrides OMP_NUM_THREADS, so it comes first.
_INTRA_OP = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")
_RANK_POOLS = {"blas": "OPENBLAS_NUM_THREADS", "compile": "TORCHINDUCTOR_COMPILE_THREADS"}
_FRONT_END_POOLS = {"tokenizer": "RAYON_NUM_THREADS", "download": "TOKIO_WORKER_THREADS"}


@dataclass(frozen=True)
class Budget:
    cores: float
    ranks: int
    threads: int
    """Intra-op threads of each rank."""
    front_end: int
    """How many threads of the front end may compute at once."""
    pools: dict[str, int]
    """The size of each other pool that a variable sets."""
    environment: dict[str, str]
    """Variables to set, on top of the environment that the budget was computed from."""
    warnings: list[str]
    """One for each user setting that asks for more threads than the CPU limit allows."""


def default_cores(gpus: int, ranks: int) -> int:
    """A pod's request and limit: two cores for each rank, and beside GPUs one more for the front end."""
    return 2 * ranks + (1 if gpus else 0)


def budget(
    cores: float, ranks: int, threads: int | None = None, environment: Mapping[str, str] | None = None
) -> Budget:
    """Divides `cores` among the thread pools. `threads`, or else the user's variables, take precedence."""
    whole_cores = max(1, int(cores))
    # The front end is idle most of the time: it gets a core of its own only once each rank has two.
    for_ranks = whole_cores - 1 if whole_cores > 2 * ranks else whole_cores
    share = min(max(1, for_ranks // ranks), MAX_THREADS)
    front_end = min(max(1, whole_cores // 4), MAX_FRONT_END_THREADS)

    user_sizes = _user_pool_sizes(environment or {})
    if threads is not None:
        user_sizes = {name: size for name, size in user_sizes.items() if name not in _INTRA_OP}
    setter = next((name for name in _INTRA_OP if name in user_sizes), None)
    intra_op = threads or (user_sizes[setter] if setter else share)

    sizes = (
        dict.fromkeys(_INTRA_OP, intra_op)
        | dict.fromkeys(_RANK_POOLS.values(), min(intra_op, share))
        | dict.fromkeys(_FRONT_END_POOLS.values(), front_end)
    )
    derived = {name: str(size) for name, size in sizes.items() if name not in user_sizes}
    pools = {pool: (sizes | user_sizes)[name] for pool, name in (_RANK_POOLS | _FRONT_END_POOLS).items()}

    asked = ({"--threads": threads} if threads else {}) | user_sizes
    warnings = []
    for name, size in asked.items():
        processes = 1 if name in _FRONT_END_POOLS.values() else ranks
        if size > max(1, whole_cores // processes):
            warnings.append(
                f"{name}={size} asks for {size * processes} threads, but the CPU limit is {cores:g}: "
                "the kernel will throttle them. Unset it, or raise the limit."
            )
    marker = ",".join(f"{name}={size}" for name, size in derived.items())
    return Budget(cores, ranks, intra_op, front_end, pools, derived | {DERIVED: marker}, warnings)


def _user_pool_sizes(environment: Mapping[str, str]) -> dict[str, int]:
    """The pool sizes that a user set. OpenMP takes a list, whose first item is the outer pool's."""
    derived = environment.get(DERIVED, "").split(",")
    user_sizes = {}
    for name in (*_INTRA_OP, *_RANK_POOLS.values(), *_FRONT_END_POOLS.values()):
        text = environment.get(name, "")
        size = text.partition(",")[0].strip()
        if f"{name}={text}" not in derived and size.isdecimal() and int(size) > 0:
            user_sizes[name] = int(size)
    return user_sizes
