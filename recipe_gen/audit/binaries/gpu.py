"""The GPU code in a library, and in the loose files beside it."""

import collections
import mmap
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from recipe_gen.runtime.archs import Arch, is_ptx
from recipe_gen.runtime.gpucode import bundle, fatbin, kernels, library
from recipe_gen.runtime.gpucode.kernels import Emptiness, Image
from recipe_gen.runtime.gpucode.library import Fatbin
from recipe_gen.runtime.toolchain.gpu_flags import OWN_ARCHS

LOOSE_FILES = re.compile(r"(?is).*\.(cubin|ptx|fatbin|hsaco|co)")
STATIC_LIBRARY_MAGIC = b"!<arch>\n"
_MAX_LOOSE_SIZE = 2**28  # bytes of a cubin or PTX file that are read
_BLOCK = 2**20
_GPU_SECTION_NAME = re.compile(rb"\.(nv|hip)_fatbin\0|__nv_relfatbin\0")
_MEMBER_HEADER_SIZE = 60
_MEMBER_SIZE_FIELD = slice(48, 58)


class LooseCode(NamedTuple):
    """GPU code outside shared libraries and programs."""

    name: str  # a file, or a pattern for several
    fatbins: list[Fatbin]


def nvidia_targets(text: str) -> list[str]:
    """The words in the text that are spelt as a fatbin's targets: sm_90a, compute_90."""
    targets = []
    for word in text.split():
        try:
            code = Arch.named(word).code
        except ValueError:
            continue
        if word in (f"sm_{code}", f"compute_{code}"):
            targets.append(word)
    return targets


def in_library(path: Path) -> list[Fatbin]:
    for_nvidia = library.read_fatbins(path)
    for_amd = [Fatbin.from_targets(archs) for archs in bundle.bundles(path)]
    return for_nvidia + for_amd


def unforced_targets(path: Path) -> list[frozenset[str]]:
    """The targets of each source file that the forced toolchain had to leave to its own flags."""
    with path.open("rb") as file:
        start, end = dict(fatbin.sections(file)).get(b".comment", (0, 0))
        file.seek(start)
        comments = file.read(min(end - start, _BLOCK)).decode(errors="replace")
    target_lists = map(nvidia_targets, re.findall(rf"{OWN_ARCHS}( [\w ]+)", comments))
    return [frozenset(targets) for targets in target_lists if targets]


def has_unforced_files(path: Path) -> bool:
    """Whether it has any such source file. This also reads a static library."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(OWN_ARCHS.encode()) >= 0


def _names_a_gpu_section(file: IO[bytes]) -> bool:
    tail = b""
    while block := file.read(_BLOCK):
        if _GPU_SECTION_NAME.search(tail + block):
            return True
        tail = block[-16:]
    return False


def _archive_members(file: IO[bytes]) -> Iterator[bytes]:
    """python-debian's reader of this format refuses the table of long names that GNU ar writes."""
    file.seek(len(STATIC_LIBRARY_MAGIC))
    while header := file.read(_MEMBER_HEADER_SIZE):
        size = int(header[_MEMBER_SIZE_FIELD])
        content = file.read(max(size, 0))
        if len(content) != size:
            raise ValueError("a member ends past the end of the file")
        yield content
        file.read(size % 2)  # members start at even offsets


def in_static_library(path: Path) -> list[Fatbin]:
    fatbins: list[Fatbin] = []
    with path.open("rb") as file, tempfile.TemporaryDirectory() as scratch:
        is_archive = file.read(len(STATIC_LIBRARY_MAGIC)) == STATIC_LIBRARY_MAGIC
        if not is_archive or not _names_a_gpu_section(file):
            return []
        member_path = Path(scratch, "member.o")
        for content in _archive_members(file):
            if content.startswith(fatbin.ELF64_MAGIC):
                member_path.write_bytes(content)
                fatbins += in_library(member_path)
    return fatbins


def in_loose_file(path: Path) -> list[Fatbin] | None:
    """None if it cannot be read."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(len(fatbin.MAGIC)) == fatbin.MAGIC:
            return [Fatbin.from_images(images) for images in library.read_images(file, 0, size)]
    if size > _MAX_LOOSE_SIZE:
        return None
    code = path.read_bytes()
    target = kernels.target_of(code)
    if not target:
        return None
    image = kernels.image(code, is_ptx(target))
    return [Fatbin.from_images({target: image})] if image else None


def _kernel_states(files: Iterable[Fatbin]) -> dict[str, dict[str, Emptiness | None]]:
    """By kernel and target: how it is empty, or None if it works in any of the files."""
    states: dict[str, dict[str, Emptiness | None]] = collections.defaultdict(dict)
    for file in files:
        for target, image in file.images.items():
            if image is None:
                continue
            for kernel in image.kernels:
                works_already = target in states[kernel] and states[kernel][target] is None
                if not works_already:
                    states[kernel][target] = image.empty.get(kernel)
    return states


def _merge(files: Iterable[Fatbin]) -> list[Fatbin]:
    """A program picks one of k_sm80.cubin and k_sm90.cubin, so a kernel has the targets of both.

    The kernels that have the same targets make one fatbin.
    """
    states = _kernel_states(files)
    kernels_by_targets = collections.defaultdict(list)
    for kernel, by_target in states.items():
        kernels_by_targets[frozenset(by_target)].append(kernel)
    merged = []
    for targets, names in kernels_by_targets.items():
        images = {}
        for target in targets:
            empty = {name: state for name in names if (state := states[name][target])}
            images[target] = Image(frozenset(names), empty)
        merged.append(Fatbin.from_images(images))
    return merged


def group_loose_files(files: Mapping[str, list[Fatbin]]) -> list[LooseCode]:
    """The files that have one target each count together, and every other file alone."""
    single_target: dict[str, Fatbin] = {}
    others = []
    for name, all_fatbins in files.items():
        fatbins = [code for code in all_fatbins if code.has_code]
        if len(fatbins) == 1 and len(fatbins[0].images) == 1 and fatbins[0].kernels:
            single_target[name] = fatbins[0]
        elif fatbins:
            others.append(LooseCode(name, fatbins))
    if not single_target:
        return others
    name = os.path.commonpath(single_target)
    if len(single_target) > 1:
        name = os.path.join(name, "*")
    return [LooseCode(name, _merge(single_target.values())), *others]
