"""Shows a fast build's progress and cost, and tells the scheduler how much memory a job takes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..archs import ArchList
from ..toolchain import watch
from ..toolchain.context import asked_archs, build_folder
from . import cgroups, jobs
from .paths import Text

_LOOK_SECONDS, _PROGRESS_SECONDS, _MEMORY_SECONDS = 0.3, 10, 120
_COMPILERS = ("cc1", "cc1plus", "cicc", "cudafe++", "ptxas", "clang", "clang++", "lto1")


def _log(record: Mapping[str, Any]) -> None:
    with (build_folder() / "costs").open("a") as file:
        file.write(json.dumps(record) + "\n")


def expect(sources: Iterable[str]) -> None:
    _log({"expected": list(map(str, sources))})


@dataclasses.dataclass
class File:
    source: str
    seconds: list[float] = dataclasses.field(default_factory=list)  # of each job
    size: int = 0
    whole_size: int = 0
    is_shared: bool = False

    def add(self, texts: Sequence[Text], is_shared: bool) -> None:
        self.size, self.is_shared = sum(text.size for text in texts), is_shared
        self.whole_size = sum(text.whole_size for text in texts)

    def save(self, is_done: bool) -> None:
        if os.path.exists("build.ninja") and not os.path.exists(mark := build_folder() / "counted"):
            mark.touch()  # with no word from setuptools, this is the plan
            rules = re.findall(
                r"(?m)^build \S+\.o: \S+ (\S+)", Path("build.ninja").read_text("latin-1")
            )
            _log({"in_ninja": rules})
        _log({**dataclasses.asdict(self), "is_done": is_done})


def smallest(archs: ArchList) -> ArchList:
    """Without the archs whose GPUs run the machine code of an older one."""
    native = archs.native
    kept = [a for a in native if a.suffix or not any(b < a and b.runs_on(a) for b in native)]
    ptx = {max(arch for arch in kept if arch <= own) for own in archs.ptx}
    return ArchList(tuple(kept), tuple(sorted(ptx)))


def _memory(process: Path) -> Iterator[tuple[str, int, int]]:
    """The name, the size and the peak of each process from this one down."""
    with contextlib.suppress(OSError, KeyError):  # it may end at any moment
        status = dict(re.findall(r"(Name|VmRSS|VmHWM):\s*(\S+)", (process / "status").read_text()))
        yield status["Name"], int(status["VmRSS"]) * 1024, int(status["VmHWM"]) * 1024
        for child in watch.children(process):
            yield from _memory(child)


def _time(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


class Meter:
    def __init__(self, folder: Path, count: int, target: Mapping[str, Any]) -> None:
        self.folder, self.count, self.memory = folder, count, cgroups.free_memory()
        self.archs = asked_archs(target)
        self.records: list[dict[str, Any]] = []
        self.recent: collections.deque[int] = collections.deque(
            maxlen=int(_MEMORY_SECONDS / _LOOK_SECONDS)
        )
        self.peak = self.total_peak = self.shown = self.read = 0
        self.start = self.looked = self.showed = 0.0
        (folder / "costs").touch()
        jobs.set_limits(folder, count, self.memory, jobs.UNKNOWN_NEED)

    def _done(self) -> list[dict[str, Any]]:
        with (self.folder / "costs").open("rb") as file:
            file.seek(self.read)
            lines = [line for line in file if line.endswith(b"\n")]
        self.read += sum(map(len, lines))
        self.records += map(json.loads, lines)
        return [record for record in self.records if record.get("is_done")]

    def _progress(self, done: Sequence[str], elapsed: float) -> str:
        def weight(sources: Iterable[str]) -> int:
            return sum(1 + len(self.archs.native) * s.endswith(".cu") for s in sources)

        plans = ([s for r in self.records for s in r.get(k, ())] for k in ("expected", "in_ninja"))
        expected = next(filter(None, plans), [])
        if len(expected) < len(done):
            return f"Fast build: {len(done)} files done"
        left = max(weight(expected) - weight(done), 0) * elapsed / weight(done)
        return f"Fast build: {len(done)} of {len(expected)} files done, about {_time(left)} left"

    def look(self) -> None:
        if (now := time.monotonic()) < self.looked + _LOOK_SECONDS:
            return
        self.looked, processes = now, list(_memory(Path("/proc", str(os.getpid()))))
        self.recent.append(
            max((peak for name, _, peak in processes if name in _COMPILERS), default=0)
        )
        self.peak = max(self.peak, self.recent[-1])
        self.total_peak = max(
            self.total_peak, sum(size for name, size, _ in processes if name in _COMPILERS)
        )
        done = [record["source"] for record in self._done()]
        self.start = self.start or (now if self.peak or done else 0)
        need = max(*self.recent, 0 if done else jobs.UNKNOWN_NEED)
        jobs.set_limits(self.folder, self.count, self.memory, need)
        if len(done) > self.shown and now > self.showed + _PROGRESS_SECONDS:
            self.shown, self.showed = len(done), now
            print(self._progress(done, now - self.start), file=sys.stderr, flush=True)

    def summary(self, of_cache: str) -> Iterator[str]:
        done = self._done()
        seconds: dict[str, float] = collections.defaultdict(float)
        for record in (record for record in self.records if "source" in record):
            seconds[record["source"]] += sum(record["seconds"])
        total = _time(sum(seconds.values()))
        yield f"Fast build: {len(done)} files, {total} of compilers, up to {self.count} at a time."
        for source in sorted(seconds, key=lambda source: -seconds[source])[:5]:
            yield f"  {_time(seconds[source]):>7}  {source}"
        peaks = (f"{size / 2**30:.1f} GB" for size in (self.peak, self.total_peak))
        yield "  Peak memory: {} in one compiler, {} in all at once.".format(*peaks)
        size, whole = (sum(record[key] for record in done) / 1e6 for key in ("size", "whole_size"))
        saved = [f"lean headers left {size:.0f} of {whole:.0f} MB to compile"] * (size < whole)
        if shared := sum(record["is_shared"] for record in done):
            saved.append(f"{shared} files were copies of others")
        yield f"  Saved: {'; '.join([*saved, of_cache])}."
        if (fewer := smallest(self.archs)) != self.archs and any(
            s.endswith(".cu") for s in seconds
        ):
            yield (
                f'  The archs "{str(fewer).replace(";", " ")}" cover the same GPUs with '
                f"{len(fewer.native)} device passes, not {len(self.archs.native)}. "
                "Kernels that need a dropped arch's features, or are tuned for it, would lose them."
            )
