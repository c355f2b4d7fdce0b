"""Limits the system calls of this process and its descendants to syscalls.toml. See seccomp(2)."""

import ctypes
import errno
import fcntl
import functools
import os
import platform
import socket
import struct
import termios
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import tomli

from recipe_gen.discovery.sandbox import kernel


class _Machine(NamedTuple):
    audit_arch: int
    seccomp_syscall: int


MACHINES = {"x86_64": _Machine(0xC000003E, 317), "aarch64": _Machine(0xC00000B7, 277)}

# What a filter can answer. An errno is added to FAIL; with 0, the call succeeds and does nothing.
ALLOW, NOTIFY, FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_MODE_FILTER = 1
NEW_LISTENER = 8
# Classic BPF, and the offsets in the `struct seccomp_data` that it reads.
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER, _ARCH, _ARGUMENTS = 0, 4, 16

_CLONE_NEWUSER = 0x10000000
_F_GETLK, _F_SETLK, _F_SETLKW, _F_OFD_GETLK, _F_OFD_SETLK, _F_OFD_SETLKW = 5, 6, 7, 36, 37, 38


class Argument(NamedTuple):
    """The values that the lower half of a call's argument may have, under a mask."""

    position: int
    values: Sequence[int]
    mask: int = 0xFFFFFFFF


def _open_flags(position: int) -> Argument:
    """Landlock checks the access mode, so a file may be truncated only if that is for writing."""
    modes = [os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_TRUNC, os.O_RDWR | os.O_TRUNC]
    return Argument(position, modes, os.O_ACCMODE | os.O_TRUNC)


def _allowed_arguments() -> dict[str, Argument]:
    descriptor_commands = [fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD]
    flag_commands = [fcntl.F_GETFL, fcntl.F_SETFL]
    lock_commands = [_F_GETLK, _F_SETLK, _F_SETLKW, _F_OFD_GETLK, _F_OFD_SETLK, _F_OFD_SETLKW]
    requests = [termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD]
    return {
        "clone": Argument(0, [0], _CLONE_NEWUSER),
        "fcntl": Argument(1, [*descriptor_commands, *flag_commands, *lock_commands]),
        "ioctl": Argument(1, [*requests, termios.TCGETS, termios.TIOCGWINSZ]),
        "open": _open_flags(1),
        "openat": _open_flags(2),
        "prlimit64": Argument(0, [0]),  # the process itself
        # Either end of a datagram pair could send to any named socket.
        "socketpair": Argument(1, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], 0xF),
    }


@functools.cache
def syscalls(machine: str) -> dict[str, dict[str, int]]:
    """For each table of syscalls.toml, the names and numbers on this machine."""
    text = (resources.files(__package__) / "syscalls.toml").read_text("utf-8")
    return {
        table: {name: numbers[machine] for name, numbers in calls.items() if machine in numbers}
        for table, calls in tomli.loads(text).items()
    }


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


def _answer(rule: int | Argument, default: int) -> list[bytes]:
    if isinstance(rule, int):
        return [_instruction(_RETURN, rule)]
    program = [_instruction(_LOAD, _ARGUMENTS + 8 * rule.position), _instruction(_AND, rule.mask)]
    for value in rule.values:
        program.append(_instruction(_JUMP_IF_EQUAL, value, skip_if_false=1))
        program.append(_instruction(_RETURN, ALLOW))
    return [*program, _instruction(_RETURN, default)]


def install(rules: Mapping[int, int | Argument], default: int, flags: int = 0) -> int:
    """Installs a filter with a rule for each system call's number."""
    machine = MACHINES[platform.machine()]
    program = [
        _instruction(_LOAD, _ARCH),  # a 32-bit program has other numbers
        _instruction(_JUMP_IF_EQUAL, machine.audit_arch, skip_if_true=1),
        _instruction(_RETURN, default),
        _instruction(_LOAD, _NUMBER),
    ]
    for number, rule in rules.items():
        answer = _answer(rule, default)
        program += [_instruction(_JUMP_IF_EQUAL, number, skip_if_false=len(answer)), *answer]
    program.append(_instruction(_RETURN, default))
    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return kernel.syscall(machine.seccomp_syscall, _SET_MODE_FILTER, flags, header)


def restrict() -> int:
    """Returns the descriptor on which the supervised calls wait for their answer."""
    tables = syscalls(platform.machine())
    answers = {
        "allowed": ALLOW,
        "supervised": NOTIFY,
        "ignored": FAIL,
        "unsupported": FAIL | errno.ENOTSUP,
    }
    rules: dict[int, int | Argument] = {}
    for table, answer in answers.items():
        rules |= dict.fromkeys(tables[table].values(), answer)
    arguments = _allowed_arguments()
    for name, number in tables["restricted"].items():
        rules[number] = arguments[name]
    return install(rules, FAIL | errno.ENOSYS, NEW_LISTENER)
