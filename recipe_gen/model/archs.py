"""Reads the arch lists that users write. `runtime.archs` knows the spellings of NVIDIA's archs."""

import re
from collections.abc import Iterable

from recipe_gen.errors import InputError
from recipe_gen.runtime import archs
from recipe_gen.runtime.archs import Arch, ArchList

_AMD_ARCH = re.compile(r"gfx(\d{2,3}[\da-f]|\d+(-\d)?-generic)(:(xnack|sramecc)[+-])*", re.ASCII)


def arch_list(native: Iterable[Arch], ptx: Iterable[Arch] = ()) -> ArchList:
    """Sorts the archs. If `ptx` is empty, the newest arch without a suffix gets PTX.

    The PTX of a suffixed arch, such as 9.0a, would not run on later GPUs.
    """
    sorted_native = sorted(set(native))
    sorted_ptx = sorted(set(ptx))
    portable = [arch for arch in sorted_native if not arch.suffix]
    if portable and not sorted_ptx:
        sorted_ptx = [portable[-1]]
    return ArchList(tuple(sorted_native), tuple(sorted_ptx))


def as_written(text: str) -> ArchList:
    """Reads a list of NVIDIA's archs, with only the PTX that it asks for."""
    try:
        return archs.parse(text)
    except ValueError as error:
        raise InputError(error) from None


def parse(text: str) -> ArchList:
    """Reads a list of NVIDIA's archs, and adds PTX if it asks for none."""
    written = as_written(text)
    return arch_list(written.native, written.ptx)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text)


def split_by_vendor(text: str) -> tuple[str, str]:
    """Splits a mixed list into a list of NVIDIA's archs and one of AMD's. Either may be empty."""
    amd = [word for word in _words(text) if word.lower().startswith("gfx")]
    nvidia = [word for word in _words(text) if word not in amd]
    return " ".join(nvidia), " ".join(amd)


def without_features(amd_arch: str) -> str:
    """gfx90a, for gfx90a:xnack-."""
    return amd_arch.partition(":")[0]


def parse_amd(text: str) -> tuple[str, ...]:
    """Reads "gfx90a;gfx1030", "gfx90a:xnack- gfx942" and the like."""
    names = _words(text.lower())
    if not names:
        raise InputError('the arch list is empty. Expected one like "gfx90a;gfx1030".')
    for name in names:
        if not _AMD_ARCH.fullmatch(name):
            raise InputError(f"{name[:40]!r} is not an AMD GPU arch. Expected one like gfx90a.")
    # By length first, so that gfx90a comes before gfx1030.
    return tuple(sorted(set(names), key=lambda name: (len(without_features(name)), name)))
