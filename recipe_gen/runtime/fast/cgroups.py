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
            ours = paths.get("")
        elif kind == "cgroup" and controller in options.split(","):
            ours = paths.get(controller)
        else:
            continue
        yield Path(mount_point)
        # In a container, the mount starts part of the way down the hierarchy.
        for group in (ours, *ours.parents) if ours else ():
            if PurePosixPath(root) in group.parents:
                yield Path(mount_point, group.relative_to(root))


def _room(group: Path) -> Iterator[int]:
    for limit_file, use_file in _MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
            limit, used = (int((group / name).read_text()) for name in (limit_file, use_file))
            stats = (group / "memory.stat").read_text()
            cache = re.findall(r"(?m)^(?:total_)?(?:in)?active_file (\d+)", stats)[-2:]
            inherited = re.findall(r"(?m)^hierarchical_memory_limit (\d+)", stats)
            yield min([limit, *map(int, inherited)]) - used + sum(map(int, cache))


def free_memory(proc: Path = _PROC) -> int:
    """In bytes, with the file cache that can be given back."""
    available = re.findall(r"MemAvailable: *(\d+)", (proc / "meminfo").read_text())[0]
    in_groups = (room for group in _groups("memory", proc) for room in _room(group))
    return min([int(available) * 1024, *in_groups])


def cores(proc: Path = _PROC) -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu", proc):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)
