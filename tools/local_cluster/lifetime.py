"""Ties a child process to its parent, so that a killed test run leaves nothing behind."""

import ctypes
import signal

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def end_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """For `preexec_fn`. The parent is the starting *thread*, so start children from a lasting one."""
    _prctl(_PR_SET_PDEATHSIG, int(by))
