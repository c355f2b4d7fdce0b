"""The GPU code in a library, and in the loose files beside it."""

import collections
import mmap
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from recipe_gen.audit.binaries import linking
from recipe_gen.runtime.archs import is_ptx
from recipe_gen.runtime.gpucode import bundle, fatbin, kernels, units
from recipe_gen.runtime.gpucode.kernels import Image
from recipe_gen.runtime.gpucode.units import Unit
from recipe_gen.runtime.toolchain.context import OWN_ARCHS

LOOSE = re.compile(r"(?is).*\.(cubin|ptx|fatbin|hsaco|co)")
_MAX_LOOSE = 2**28  # bytes of a cubin or PTX file that are read
_BLOCK = 2**20
STATIC_LIBRARY = b"!<arch>\n"
_MEMBER_HEADER, _MEMBER_SIZE = 60, slice(48, 58)  # its length, and where it has the size


class Loose(NamedTuple):
    name: str  # a file, or a pattern for several
    fatbins: list[Unit]


def in_library(path: Path) -> list[Unit]:
    return units.read(path) + [Unit(dict.fromkeys(archs)) for archs in bundle.bundles(path)]


def own_archs(path: Path) -> list[frozenset[str]]:
    """The targets of each source file that the forced toolchain had to leave to its own flags."""
    with path.open("rb") as file:
        start, end = dict(fatbin.sections(file)).get(b".comment", (0, 0))
        file.seek(start)
        comment = file.read(min(end - start, _BLOCK)).decode(errors="replace")
    lists = re.findall(rf"{OWN_ARCHS}((?: (?:sm|compute)_\d{{2,3}}[af]?)+)", comment)
    return [frozenset(text.split()) for text in lists]


def has_own_archs(path: Path) -> bool:
    """Whether there is any such source file in it. This also reads a static library."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(OWN_ARCHS.encode()) >= 0


def _is_in_archive(data: IO[bytes]) -> bool:
    """Whether a static library has any GPU code."""
    tail = b""
    while block := data.read(_BLOCK):
        if re.search(rb"\.(nv|hip)_fatbin\0|__nv_relfatbin\0", tail + block):
            return True
        tail = block[-16:]
    return False


def _archive_members(file: IO[bytes]) -> Iterator[bytes]:
    """python-debian's reader of this format refuses the table of long names that GNU ar writes."""
    file.seek(len(STATIC_LIBRARY))
    while header := file.read(_MEMBER_HEADER):
        size = int(header[_MEMBER_SIZE])
        content = file.read(max(size, 0))
        if len(content) != size:
            raise ValueError("a member ends past the end of the file")
        yield content
        file.read(size % 2)  # members start at even places


def in_static_library(path: Path) -> list[Unit]:
    found: list[Unit] = []
    with path.open("rb") as file, tempfile.TemporaryDirectory() as scratch:
        if file.read(len(STATIC_LIBRARY)) != STATIC_LIBRARY or not _is_in_archive(file):
            return []
        member_path = Path(scratch, "member.o")
        for content in _archive_members(file):
            if content.startswith(linking.MAGIC):
                member_path.write_bytes(content)
                found += in_library(member_path)
    return found


def in_loose_file(path: Path) -> list[Unit] | None:
    """None if it cannot be read."""
    with path.open("rb") as file:
        if file.read(len(fatbin.MAGIC)) == fatbin.MAGIC:
            found = units.unpacked(file, 0, path.stat().st_size)
            return [Unit(images, units.names_in(images.values())) for images in found]
        file.seek(0)
        code = file.read(_MAX_LOOSE + 1)
    target = kernels.target_of(code) if len(code) <= _MAX_LOOSE else None
    if not (target and (image := kernels.image(code, is_ptx(target)))):
        return None
    return [Unit({target: image}, image.kernels)]


def _pooled(files: Iterable[Unit]) -> list[Unit]:
    """A program picks one of k_sm80.cubin and k_sm90.cubin, so a kernel has the targets of both."""
    states: dict[str, dict[str, str | None]] = collections.defaultdict(dict)
    for target, image in (item for unit in files for item in unit.images.items()):
        for kernel in image.kernels if image else ():
            if image and states[kernel].get(target, "is new"):
                states[kernel][target] = image.empty.get(kernel)
    alike = collections.defaultdict(list)
    for kernel, by_target in states.items():
        alike[frozenset(by_target)].append(kernel)

    def image_of(names: list[str], target: str) -> Image:
        return Image(frozenset(names), {n: kind for n in names if (kind := states[n][target])})

    return [
        Unit({target: image_of(names, target) for target in targets}, frozenset(names))
        for targets, names in alike.items()
    ]


def loose(files: Mapping[str, list[Unit]]) -> list[Loose]:
    """Files for one target each count together, and each other fatbin alone."""
    with_code = {
        n: own for n, found in files.items() if (own := list(filter(units.has_code, found)))
    }
    single = {
        name: found[0]
        for name, found in with_code.items()
        if len(found) == len(found[0].images) == 1 and found[0].kernels
    }
    others = [Loose(name, found) for name, found in with_code.items() if name not in single]
    if not single:
        return others
    name = os.path.join(os.path.commonpath(single), "*") if len(single) > 1 else next(iter(single))
    return [Loose(name, _pooled(single.values())), *others]
