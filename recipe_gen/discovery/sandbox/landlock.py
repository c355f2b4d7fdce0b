"""Limits the files that this process and its descendants can open. See landlock(7).

Only the first version of Landlock is used, so the sandbox is the same on every kernel from 5.13 on.
seccomp.py and supervisor.py cover what later versions add.
"""

import enum
import os
import stat
import struct
from pathlib import Path

from recipe_gen.discovery.sandbox import kernel
from recipe_gen.discovery.sandbox.paths import Grants

# These system calls have the same numbers on every architecture.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
_RULE_PATH_BENEATH = 1


class Access(enum.IntFlag):
    EXECUTE = 1 << 0
    WRITE_FILE = 1 << 1
    READ_FILE = 1 << 2
    READ_DIR = 1 << 3
    REMOVE_DIR = 1 << 4
    REMOVE_FILE = 1 << 5
    MAKE_CHAR = 1 << 6
    MAKE_DIR = 1 << 7
    MAKE_REG = 1 << 8
    MAKE_SOCK = 1 << 9
    MAKE_FIFO = 1 << 10
    MAKE_BLOCK = 1 << 11
    MAKE_SYM = 1 << 12


_EVERYTHING = Access(sum(Access))
_READ = Access.EXECUTE | Access.READ_FILE | Access.READ_DIR
_FOR_FILES = Access.EXECUTE | Access.READ_FILE | Access.WRITE_FILE


def _allow(ruleset: int, path: Path, access: Access) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            access &= _FOR_FILES
        rule = struct.pack("=Qi", access, descriptor)
        kernel.syscall(ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)


def restrict(grants: Grants) -> None:
    attributes = struct.pack("=Q", _EVERYTHING)
    ruleset = kernel.syscall(CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path in grants.listable:
            _allow(ruleset, path, Access.READ_DIR)
        for path in grants.readable:
            _allow(ruleset, path, _READ)
        for path in grants.writable:
            _allow(ruleset, path, _EVERYTHING)
        kernel.syscall(RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
