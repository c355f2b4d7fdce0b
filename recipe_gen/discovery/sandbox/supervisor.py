"""Answers, from outside, the system calls that Landlock cannot judge. See seccomp_unotify(2).

Landlock lets chmod, utime and kill reach anything, and refuses every rename or link to another
folder. Here each is allowed for the sandbox's own files and processes, and only for those.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from recipe_gen.discovery.sandbox import seccomp

_RECEIVE, _SEND = 0xC0502100, 0xC0182101  # ioctl requests
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")  # id, pid, flags, number, arch, address, arguments
_RESPONSE = struct.Struct("=QqiI")  # id, result, negative errno, flags
_CONTINUE = 1  # the kernel goes on with the call
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_PATH_MAX = 4096


def _as_int(argument: int) -> int:
    return ctypes.c_int(argument).value


def _path_argument(pid: int, folder: int, address: int) -> str:
    """The path that a process has given, as this process can open it. With none, the descriptor."""
    start = f"/proc/{pid}/cwd" if folder == _AT_FDCWD else f"/proc/{pid}/fd/{folder}"
    if not address:
        return start
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(address)
        path = os.fsdecode(memory.read(_PATH_MAX).partition(b"\0")[0])
    if path.startswith("/proc/self/"):  # glibc's way to change a file that it has open
        return path.replace("self", str(pid), 1)
    return os.path.join(start, path)


@contextlib.contextmanager
def _checked(path: str, writable: Path, flags: int = 0) -> Iterator[str]:
    """Holds the file open, so that the process cannot swap it for a link after the check."""
    descriptor = os.open(path, os.O_PATH | flags)
    try:
        opened = f"/proc/self/fd/{descriptor}"
        if not Path(os.readlink(opened)).is_relative_to(writable):
            raise PermissionError(errno.EACCES, path)
        yield opened
    finally:
        os.close(descriptor)


def _chmod(path: str, mode: int, writable: Path) -> None:
    with _checked(path, writable) as opened:
        if os.path.isdir(opened):
            mode |= stat.S_IRWXU  # or it could not be deleted afterwards
        os.chmod(opened, mode & 0o777)


def _touch(path: str, writable: Path, is_link: bool = False) -> None:
    """Sets the present time, whichever was asked for: nothing is built, so dates decide nothing."""
    with _checked(path, writable, os.O_NOFOLLOW if is_link else 0) as opened:
        os.utime(opened)


@contextlib.contextmanager
def _in_checked_folder(path: str, writable: Path) -> Iterator[str]:
    """For a call that does not follow a link at the end of the path."""
    folder, name = os.path.split(path.rstrip("/"))
    with _checked(folder, writable) as opened:
        yield f"{opened}/{name}"


def _rename_or_link(call: str, old: str, new: str, writable: Path) -> None:
    with _in_checked_folder(old, writable) as source, _in_checked_folder(new, writable) as target:
        if call.startswith("rename"):
            os.rename(source, target)
        else:
            os.link(source, target, follow_symlinks=False)


def _is_in_group(target: int, group: int) -> bool:
    """`target` is kill's first argument: a process, 0 for the caller's group, or minus a group."""
    if target > 0:
        return os.getpgid(target) == group
    return target in (0, -group)


def _perform(name: str, pid: int, arguments: list[int], group: int, writable: Path) -> int:
    """Returns the response's flags, or raises the error that the caller is to get."""
    first, second, third, fourth, *_ = arguments
    if name == "chmod":
        _chmod(_path_argument(pid, _AT_FDCWD, first), second, writable)
    elif name == "fchmodat":
        _chmod(_path_argument(pid, _as_int(first), second), third, writable)
    elif name == "fchmod":
        _chmod(_path_argument(pid, _as_int(first), 0), second, writable)
    elif name in ("utime", "utimes"):
        _touch(_path_argument(pid, _AT_FDCWD, first), writable)
    elif name == "utimensat":
        is_link = bool(fourth & _AT_SYMLINK_NOFOLLOW)
        _touch(_path_argument(pid, _as_int(first), second), writable, is_link)
    elif name in ("rename", "link"):
        old, new = _path_argument(pid, _AT_FDCWD, first), _path_argument(pid, _AT_FDCWD, second)
        _rename_or_link(name, old, new, writable)
    elif name in ("renameat", "linkat"):
        old = _path_argument(pid, _as_int(first), second)
        new = _path_argument(pid, _as_int(third), fourth)
        _rename_or_link(name, old, new, writable)
    elif _is_in_group(_as_int(first), group):
        return _CONTINUE
    else:
        raise PermissionError(errno.EPERM, name)
    return 0


def answer(listener: int, group: int, writable: Path) -> None:
    """Answers the next waiting call. `group` is the process group of the whole sandbox."""
    supervised = seccomp.syscalls(platform.machine())["supervised"]
    names = {number: name for name, number in supervised.items()}
    with contextlib.suppress(FileNotFoundError):  # the caller was killed or interrupted meanwhile
        notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        call, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        try:
            flags = _perform(names[number], pid, arguments, group, writable)
            response = _RESPONSE.pack(call, 0, 0, flags)
        except OSError as error:
            response = _RESPONSE.pack(call, 0, -(error.errno or errno.EPERM), 0)
        except OverflowError:  # no address at all
            response = _RESPONSE.pack(call, 0, -errno.EFAULT, 0)
        fcntl.ioctl(listener, _SEND, response)
