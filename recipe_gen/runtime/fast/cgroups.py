"""The cores and the memory that this process may use, within its cgroups of version 1 and 2."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc")
# Each limit, and the use that counts against it. Past memory.high, the kernel stalls a process.
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def _groups(controller: str, proc: Path) -> Iterator[Path]:
    """The folders of our cgroup and of its ancestors, as far as they are mounted."""
    try:
        memberships = (proc / "self/cgroup").read_text().splitlines()
        mounts = os.fsdecode((proc / "self/mountinfo").read_bytes()).splitlines()
    except OSError:
        return
    paths = {}  # by controller; version 2 has the empty name
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for mount in mounts:
        fields = mount.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind == "cgroup2":
            our_group = paths.get("")
        elif kind == "cgroup" and controller in options.split(","):
            our_group = paths.get(controller)
        else:
            continue
        yield Path(mount_point)
        if our_group is None:
            continue
        # In a container, the mount starts part of the way down the hierarchy.
        for group in (our_group, *our_group.parents):
            if PurePosixPath(root) in group.parents:
                yield Path(mount_point, group.relative_to(root))


def _free_under_limits(group: Path) -> Iterator[int]:
    """The bytes that are left under each of a group's memory limits."""
    for limit_file, use_file in _MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
            limit = int((group / limit_file).read_text())
            used = int((group / use_file).read_text())
            stats = (group / "memory.stat").read_text()
            # Version 1 has the totals with the group's children last.
            cache = re.findall(r"(?m)^(?:total_)?(?:in)?active_file (\d+)", stats)[-2:]
            inherited = re.findall(r"(?m)^hierarchical_memory_limit (\d+)", stats)
            yield min([limit, *map(int, inherited)]) - used + sum(map(int, cache))


def free_memory(proc: Path = _PROC) -> int:
    """In bytes, with the file cache that can be given back."""
    available = re.findall(r"MemAvailable: *(\d+)", (proc / "meminfo").read_text())[0]
    free = [int(available) * 1024]
    for group in _groups("memory", proc):
        free += _free_under_limits(group)
    return min(free)


def cores(proc: Path = _PROC) -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu", proc):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
                text = " ".join((group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)
