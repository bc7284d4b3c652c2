"""Limits on a process that handles untrusted input, enforced by the kernel so that they hold in native code.

They contain faults (crashes, loops, huge allocations). They are not a security boundary.
"""

import ctypes
import gc
import os
import resource
import signal
import traceback
from collections.abc import Callable, Collection
from pathlib import Path

TIME_LIMIT_EXIT = -signal.SIGPROF
"""The exit code of a process that ran past `limit_cpu_time`."""
MEMORY_LIMIT_EXIT = -signal.SIGABRT
"""The exit code of a process that ran past `limit_memory`: Rust aborts when an allocation fails."""
SEGFAULT_EXIT = -signal.SIGSEGV
KILLED_EXIT = -signal.SIGKILL

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def fork(main: Callable[[], object], keep_fds: Collection[int]) -> int:
    """Runs `main` in a child that dies with this process, and returns its pid. The caller has one thread."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        die_with_parent(parent)
        _release_fds(keep={0, 1, 2, *keep_fds})
        main()
    except MemoryError:
        os.abort()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _release_fds(keep: set[int]) -> None:
    """Points the others at /dev/null. Their numbers must not be reused: libuv closes its own at each fork."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in {int(entry.name) for entry in Path("/proc/self/fd").iterdir()} - keep - {null}:
        os.dup2(null, fd, inheritable=False)


def die_with_parent(parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def ignore_stop_signals() -> None:
    """The server handles these, and ends its helper processes itself."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def make_expendable() -> None:
    """Leaves signals to the server, writes no core dumps, and volunteers for the OOM killer."""
    ignore_stop_signals()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    Path("/proc/self/oom_score_adj").write_text("1000")


def silence_stderr() -> None:
    """Native libraries print their panics, which quote the caller's input and break the log's format."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    os.close(null)


def limit_cpu_time(seconds: float) -> None:
    """Kills this process once it has used this much more CPU time. 0 lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(more_bytes: int) -> None:
    """Makes allocations fail once this process has grown by this much."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = _statm("self")[5] + more_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (soft if hard < 0 else min(soft, hard), hard))


def prepare_heap_for_workers() -> None:
    """A fork server calls this once, before it forks any worker."""
    _libc.malloc_trim(0)  # A worker could otherwise fill freed pages that it inherited, and not seem to grow.
    gc.freeze()  # A collection in a worker would otherwise copy every page that holds an object.


def anonymous_memory(pid: int) -> int:
    """Resident bytes that no file backs, including pages shared with the parent after a fork."""
    _, resident, file_backed, *_ = _statm(pid)
    return resident - file_backed


def describe_exit(code: int) -> str:
    """Completes "the process ...", given `Popen.returncode`."""
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')} ({signal.strsignal(-code)})"


def _statm(pid: int | str) -> list[int]:
    pages = Path(f"/proc/{pid}/statm").read_bytes().split()
    return [int(count) * resource.getpagesize() for count in pages]
