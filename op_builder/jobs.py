"""How many compilers run at once. ninja's own default takes no account of most cgroup limits."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from op_builder.errors import BuildError

_BYTES_PER_JOB = 2**30
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def _numbers(path: Path) -> list[int]:
    """Those in a cgroup's file. There are none if it is missing, or starts with "max" or -1."""
    try:
        words = path.read_text(encoding="ascii").split()
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's, of version 1 or 2, and those above them."""
    try:
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / folder


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The number of jobs that each CPU quota and each memory limit allows."""
    for group in _cgroups(root):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        for numbers in (_numbers(group / "cpu.max"), version_1):
            if len(numbers) == 2:
                quota, period = numbers
                yield math.ceil(quota / period)
        for name in _MEMORY_LIMITS:
            for limit in _numbers(group / name):
                yield max(limit // _BYTES_PER_JOB, 1)


def count(env: Mapping[str, str]) -> int:
    asked = env.get("MAX_JOBS", "").strip()
    if not asked:
        return min([len(os.sched_getaffinity(0)), *cgroup_limits()])
    if not (asked.isdecimal() and int(asked) > 0):
        raise BuildError(f"MAX_JOBS is {asked!r}; expected a positive whole number")
    return int(asked)
