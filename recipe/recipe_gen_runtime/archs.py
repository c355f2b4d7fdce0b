"""NVIDIA's GPU archs: their spellings, and which code runs where."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_SPELLING = re.compile(
    r"(?P<prefix>sm_?|compute_)?(?P<major>\d{1,2})(?P<dot>\.?)(?P<minor>\d)(?P<suffix>[af]?)"
    r"(?P<ending>\+ptx|-real|-virtual)?",
    re.ASCII,
)
_TARGET = re.compile(r"\b(sm|compute|lto)_(\d{2,3}[af]?)(?![\w.])")
_SPECIFICITY = {"": 0, "f": 1, "a": 2}  # of each suffix


@dataclass(frozen=True, order=True)
class Arch:
    major: int
    minor: int
    suffix: str = ""  # "a": for this arch alone; "f": for its family

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def named(word: str) -> Arch:
        """From any spelling, such as 9.0a, 90a or sm_90a."""
        match = _match(word)
        return Arch(int(match["major"]), int(match["minor"]), match["suffix"])

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}"

    @property
    def code(self) -> str:
        """As in nvcc's sm_90a."""
        return f"{self.major}{self.minor}{self.suffix}"

    @property
    def plain(self) -> Arch:
        """Without its suffix."""
        return Arch(self.major, self.minor)

    @property
    def is_embedded(self) -> bool:
        """A Jetson, which shares machine code with no other GPU."""
        return self.plain.code in ("32", "53", "62", "72", "87", "101", "110")

    @property
    def chip(self) -> Arch:
        """CUDA 13 renamed 10.1 to 11.0."""
        return Arch(11, 0) if self.plain == Arch(10, 1) else self.plain

    def runs_on(self, gpu: Arch) -> bool:
        """Whether machine code for this arch runs on a GPU."""
        if self.suffix == "a" or self.is_embedded or gpu.is_embedded:
            return self.chip == gpu.chip
        return self.major == gpu.major and self.minor <= gpu.minor

    def compiles_for(self, gpu: Arch) -> bool:
        """Whether a driver can compile PTX of this arch for a GPU."""
        return self.runs_on(gpu) if self.suffix else self.chip <= gpu.chip


@dataclass(frozen=True)
class ArchList:
    native: tuple[Arch, ...]  # sorted
    ptx: tuple[Arch, ...]  # those of them that are also shipped as PTX

    def __str__(self) -> str:
        """As in TORCH_CUDA_ARCH_LIST."""
        return ";".join(f"{arch}+PTX" if arch in self.ptx else str(arch) for arch in self.native)

    @property
    def targets(self) -> list[str]:
        """As in a fatbin."""
        return [f"sm_{a.code}" for a in self.native] + [f"compute_{a.code}" for a in self.ptx]

    @property
    def cmake(self) -> str:
        """As in CUDAARCHS."""
        return ";".join(a.code if a in self.ptx else f"{a.code}-real" for a in self.native)

    def variables(self, samples: Mapping[str, str]) -> dict[str, str]:
        """The variables that builds read. `samples` has a sample value for each of a project's."""
        variables = {name: self._spelt_like(sample) for name, sample in samples.items()}
        return {**variables, "TORCH_CUDA_ARCH_LIST": str(self), "CUDAARCHS": self.cmake}

    def _spelt_like(self, sample: str) -> str:
        """Spelt as in a sample such as "80;90", "8.0 9.0" or "sm_80,sm_90"."""
        prefix, dot, separator = re.findall(r"^(\D*)\d+(\.?)\d([ ,;]+)", sample)[0]
        numbers = [str(arch) if dot else arch.code for arch in self.native]
        return str(separator).join(prefix + number for number in numbers)

    def narrowed(self, to: str) -> ArchList:
        """What is left for a module that has only the archs ">=8.0", or "8.0 9.0a"."""
        if to.startswith(">="):
            floor = Arch.named(to[2:].strip())
            native = [arch for arch in self.native if arch >= floor]
            ptx = [arch for arch in self.ptx if arch >= floor]
        else:
            listed = parse(to)
            native = [arch for arch in listed.native if any(map(arch.runs_on, self.native))]
            ptx = [arch for arch in listed.ptx if arch in native]
        return ArchList(tuple(native), tuple(ptx))


def _match(word: str) -> re.Match[str]:
    if not (match := _SPELLING.fullmatch(word.lower())):
        raise ValueError(
            f"{word[:40]!r} is not a GPU arch. Expected one like 8.6, sm_86, 9.0a or 12.0+PTX."
        )
    return match


def parse(text: str, cmake: bool = False) -> ArchList:
    """Reads "8.0 8.6", "8.0;8.6+PTX", "sm_80,compute_86" and the like, with no PTX unasked.

    To CMake, a bare "86" asks for PTX too.
    """
    native, ptx = set(), set()
    for word in re.findall(r"[^\s,;]+", text):
        prefix, dot, ending = _match(word).group("prefix", "dot", "ending")
        arch = Arch.named(word)
        native.add(arch)
        is_bare = not (prefix or dot or ending)
        if ending in ("+ptx", "-virtual") or prefix == "compute_" or (cmake and is_bare):
            ptx.add(arch)
    if not native:
        raise ValueError('the arch list is empty. Expected one like "8.0;9.0".')
    return ArchList(tuple(sorted(native)), tuple(sorted(ptx)))


def find_targets(text: str) -> list[tuple[str, Arch]]:
    """Each word such as sm_90a in a text, as its kind ("sm", "compute" or "lto") and its arch."""
    return [(kind, Arch.named(code)) for kind, code in _TARGET.findall(text)]


def is_ptx(target: str) -> bool:
    return target.startswith("compute_")


def serving(targets: Iterable[str], gpu: Arch) -> str | None:
    """Which of some targets, like sm_90a and compute_80, the driver takes for a GPU.

    Machine code comes before PTX, then the nearest arch, then the most specific code.
    """
    ranked = []
    for target in targets:
        arch = Arch.named(target)
        is_usable = arch.compiles_for(gpu) if is_ptx(target) else arch.runs_on(gpu)
        if is_usable:
            ranked.append((not is_ptx(target), arch.chip, _SPECIFICITY[arch.suffix], target))
    return max(ranked)[-1] if ranked else None
