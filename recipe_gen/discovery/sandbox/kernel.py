"""The Linux system calls that Python has no wrapper for."""

import ctypes
import os

_PR_SET_NO_NEW_PRIVS = 38


def _call(function: str, arguments: tuple[int | bytes | None, ...]) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = int(getattr(libc, function)(*words))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(number: int, *arguments: int | bytes | None) -> int:
    return _call("syscall", (number, *arguments))


def forbid_new_privileges() -> None:
    """Landlock and seccomp require this of a process that is not root."""
    _call("prctl", (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
