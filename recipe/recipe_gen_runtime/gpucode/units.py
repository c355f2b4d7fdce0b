"""A library's GPU code as the driver loads it: in units, each with its kernels for each target."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, Mapping, NamedTuple, Optional  # noqa: UP035 (Python 3.8)

from ..archs import Arch, is_ptx, serving
from . import fatbin, kernels

_THREADS = 3  # that read and unpack, each with one image in memory
_DEVICE_RUNTIME = "_cuda_device_runtime_"  # in the kernels that NVIDIA's cudadevrt brings
# By target. None stands for code that could not be read.
Images = Mapping[str, Optional[kernels.Image]]  # noqa: UP045 (evaluated on Python 3.8)


class Unit(NamedTuple):
    """The fatbin of one source file, or of one device link."""

    images: Images
    kernels: frozenset[str] = frozenset()  # those that the host can launch
    parts: Sequence[Images] = ()  # what it was linked from, which the driver can link again

    @property
    def targets(self) -> set[str]:
        shared = set.intersection(*map(set, self.parts)) if self.parts else set()
        return {*self.images, *filter(is_ptx, shared)}


def names_in(images: Iterable[kernels.Image | None]) -> frozenset[str]:
    return frozenset().union(*(image.kernels for image in images if image))


def unpacked(file: BinaryIO, start: int, end: int) -> list[Images]:
    def image(entry: fatbin.Entry) -> kernels.Image | None:
        code = fatbin.content(file, entry)
        return kernels.image(code, is_ptx(entry.target)) if code else None

    found = list(fatbin.between(file, start, end))
    with ThreadPoolExecutor(_THREADS) as pool:
        images = pool.map(image, [entry for entries in found for entry in entries])
        return [{entry.target: next(images) for entry in entries} for entries in found]


def _with_parts(units: list[Unit], parts: list[Images]) -> list[Unit]:
    """Gives each device link its parts. Nothing in the file says plainly which those are."""
    named = [(part, names_in(part.values())) for part in parts]
    relocatable = frozenset().union(*(names for _, names in named))
    links = [
        unit
        for unit in units
        if not any(map(is_ptx, unit.images)) and (unit.kernels & relocatable or not unit.kernels)
    ]
    if not links:
        return units
    archs = [Arch.named(target) for link in links for target in link.images]
    linked = frozenset().union(*(link.kernels for link in links))
    found = [unit for unit in units if not any(unit is link for link in links)]
    largest = max(links, key=lambda link: len(link.kernels))
    for link in links:
        own = [part for part, names in named if names & link.kernels]
        others = [(p, names) for p, names in named if link is largest and not names & linked]
        # The linker drops unused kernels, and with a mere warning any file that lacks its arch.
        lost = (names for p, names in others if not any(serving(p, arch) for arch in archs))
        found.append(Unit(link.images, link.kernels.union(*lost), own + [p for p, _ in others]))
    return found


def _launchable(unit: Unit, is_registered: Callable[[str], bool]) -> Unit:
    """A kernel that only some archs have may be unknown to the host's half of the compiler."""
    own = frozenset(name for name in unit.kernels if _DEVICE_RUNTIME not in name)
    everywhere = own.intersection(*(i.kernels for i in unit.images.values() if i))
    return unit._replace(kernels=everywhere.union(filter(is_registered, own - everywhere)))


def has_code(unit: Unit) -> bool:
    """Not so nvcc's link stub, or a .cu file with no kernel."""
    return bool(unit.kernels) or None in unit.images.values()


def read(path: Path) -> list[Unit]:
    """Of an ELF or PE file. Raises ValueError if it is damaged."""
    with path.open("rb") as file:
        sections = list(fatbin.sections(file))
        whole, parts = (
            unpacked(file, *dict(sections).get(name, (0, 0)))
            for name in (fatbin.WHOLE, fatbin.RELOCATABLE)
        )

        @functools.lru_cache(maxsize=1)
        def constants() -> tuple[bytes, set[bytes]]:
            text = b""
            for start, end in (span for name, span in sections if name.startswith(b".rodata")):
                file.seek(start)
                text += file.read(end - start)
            return text, set(re.findall(rb"_Z[\w$]+", text))

        def is_registered(kernel: str) -> bool:
            (text, mangled), name = constants(), kernel.encode()
            return name[name.index(b"_Z") :] in mangled if b"_Z" in name else name + b"\0" in text

        units = [Unit(images, names_in(images.values())) for images in whole or parts]
        units = _with_parts(units, parts) if whole and parts else units
        return list(filter(has_code, (_launchable(unit, is_registered) for unit in units)))
