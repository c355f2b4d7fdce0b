"""A library's GPU code as the driver sees it: fatbins, each with its kernels for each target."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, Mapping, NamedTuple, Optional  # noqa: UP035 (Python 3.8)

from ..archs import Arch, is_ptx, serving
from . import fatbin, kernels

_THREADS = 3  # that read and unpack, each with one image in memory
_DEVICE_RUNTIME = "_cuda_device_runtime_"  # in the names of the kernels of NVIDIA's cudadevrt
# By target. None stands for code that could not be read.
Images = Mapping[str, Optional[kernels.Image]]  # noqa: UP045 (evaluated on Python 3.8)


class Fatbin(NamedTuple):
    """The GPU code of one source file, or of one device link."""

    images: Images
    kernels: frozenset[str] = frozenset()  # those that the host can launch
    link_inputs: Sequence[Images] = ()  # relocatable code, which the driver can link again

    @classmethod
    def from_images(cls, images: Images) -> Fatbin:
        return cls(images, kernels_in(images.values()))

    @classmethod
    def from_targets(cls, targets: Iterable[str]) -> Fatbin:
        """For code whose kernels are not read, such as AMD's."""
        return cls(dict.fromkeys(targets))

    @property
    def targets(self) -> set[str]:
        """Those of its images, and the PTX that all of its link inputs have."""
        targets = set(self.images)
        if self.link_inputs:
            shared = set.intersection(*map(set, self.link_inputs))
            targets.update(filter(is_ptx, shared))
        return targets

    @property
    def has_unread_code(self) -> bool:
        return None in self.images.values()

    @property
    def has_code(self) -> bool:
        """False for nvcc's link stub, and for a .cu file with no kernel."""
        return bool(self.kernels) or self.has_unread_code


def kernels_in(images: Iterable[kernels.Image | None]) -> frozenset[str]:
    return frozenset().union(*(image.kernels for image in images if image))


def read_images(file: BinaryIO, start: int, end: int) -> list[Images]:
    """The images of each fatbin in a stretch of a file."""

    def read_image(entry: fatbin.Entry) -> kernels.Image | None:
        code = fatbin.read_code(file, entry)
        return kernels.image(code, is_ptx(entry.target)) if code else None

    entry_lists = list(fatbin.scan(file, start, end))
    all_entries = [entry for entries in entry_lists for entry in entries]
    with ThreadPoolExecutor(_THREADS) as pool:
        images = dict(zip(all_entries, pool.map(read_image, all_entries)))  # noqa: B905 (Python 3.8)
    return [{entry.target: images[entry] for entry in entries} for entries in entry_lists]


def _is_device_link(code: Fatbin, relocatable_kernels: frozenset[str]) -> bool:
    if any(map(is_ptx, code.images)):
        return False
    return not code.kernels or bool(code.kernels & relocatable_kernels)


def _with_link_inputs(fatbins: list[Fatbin], relocatable: list[Fatbin]) -> list[Fatbin]:
    """Gives each device link its inputs. The file does not record them, so kernel names decide."""
    relocatable_kernels = frozenset().union(*(code.kernels for code in relocatable))
    links = [code for code in fatbins if _is_device_link(code, relocatable_kernels)]
    if not links:
        return fatbins
    linked_archs = [Arch.named(target) for link in links for target in link.images]
    linked_kernels = frozenset().union(*(link.kernels for link in links))

    # An input that left no kernel in any link is taken to belong to the largest.
    largest = max(links, key=lambda link: len(link.kernels))
    unplaced = [code for code in relocatable if not code.kernels & linked_kernels]
    # The linker drops unused kernels, and with a mere warning any file that lacks its arch.
    dropped_kernels: set[str] = set()
    for code in unplaced:
        if not any(serving(code.images, arch) for arch in linked_archs):
            dropped_kernels.update(code.kernels)

    result = [code for code in fatbins if not _is_device_link(code, relocatable_kernels)]
    for link in links:
        inputs = [code for code in relocatable if code.kernels & link.kernels]
        launchable = link.kernels
        if link is largest:
            inputs += unplaced
            launchable |= dropped_kernels
        result.append(Fatbin(link.images, launchable, [code.images for code in inputs]))
    return result


class _HostStrings:
    """The host code's constants, which name every kernel that it registers. Read on first use."""

    def __init__(self, file: BinaryIO, spans: Sequence[tuple[int, int]]) -> None:
        self._file = file
        self._spans = spans

    @functools.cached_property
    def _text(self) -> bytes:
        parts = []
        for start, end in self._spans:
            self._file.seek(start)
            parts.append(self._file.read(end - start))
        return b"".join(parts)

    @functools.cached_property
    def _mangled_names(self) -> set[bytes]:
        return set(re.findall(rb"_Z[\w$]+", self._text))

    def has_kernel(self, kernel: str) -> bool:
        name = kernel.encode()
        if b"_Z" in name:
            return name[name.index(b"_Z") :] in self._mangled_names
        return name + b"\0" in self._text


def _with_launchable_kernels(code: Fatbin, host: _HostStrings) -> Fatbin:
    """A kernel that only some archs have may be unknown to the host's half of the compiler."""
    candidates = frozenset(name for name in code.kernels if _DEVICE_RUNTIME not in name)
    everywhere = candidates.intersection(
        *(image.kernels for image in code.images.values() if image)
    )
    registered = filter(host.has_kernel, candidates - everywhere)
    return code._replace(kernels=everywhere.union(registered))


def read_fatbins(path: Path) -> list[Fatbin]:
    """Those of an ELF or PE file that hold code. Raises ValueError if it is damaged."""
    with path.open("rb") as file:
        sections = list(fatbin.sections(file))

        def fatbins_in(section: bytes) -> list[Fatbin]:
            start, end = dict(sections).get(section, (0, 0))
            return [Fatbin.from_images(images) for images in read_images(file, start, end)]

        linked = fatbins_in(fatbin.LINKED_SECTION)
        relocatable = fatbins_in(fatbin.RELOCATABLE_SECTION)
        if linked and relocatable:
            fatbins = _with_link_inputs(linked, relocatable)
        else:
            fatbins = linked or relocatable
        host = _HostStrings(file, [span for name, span in sections if name.startswith(b".rodata")])
        fatbins = [_with_launchable_kernels(code, host) for code in fatbins]
    return [code for code in fatbins if code.has_code]
