"""Arch lists as users write them."""

import re
from collections.abc import Iterable

from recipe_gen.errors import InputError
from recipe_gen.runtime import archs
from recipe_gen.runtime.archs import Arch, ArchList

AMD = re.compile(r"gfx(\d{2,3}[\da-f]|\d+(-\d)?-generic)(:(xnack|sramecc)[+-])*", re.ASCII)


def arch_list(native: Iterable[Arch], ptx: Iterable[Arch] = ()) -> ArchList:
    """Unless `ptx` says otherwise, the newest arch whose PTX later GPUs can run gets PTX."""
    ordered = sorted(set(native))
    return ArchList(
        tuple(ordered), tuple(sorted(set(ptx)) or [a for a in ordered if not a.suffix][-1:])
    )


def as_written(text: str) -> ArchList:
    try:
        return archs.parse(text)
    except ValueError as error:
        raise InputError(error) from None


def parse(text: str) -> ArchList:
    written = as_written(text)
    return arch_list(written.native, written.ptx)


def parse_amd(text: str) -> tuple[str, ...]:
    """Reads "gfx90a;gfx1030", "gfx90a:xnack- gfx942" and the like."""
    names = re.findall(r"[^\s,;]+", text.lower())
    for name in names:
        if not AMD.fullmatch(name):
            raise InputError(f"{name[:40]!r} is not an AMD GPU arch. Expected one like gfx90a.")
    if not names:
        raise InputError('the arch list is empty. Expected one like "gfx90a;gfx1030".')
    return tuple(sorted(set(names), key=lambda name: (len(name.partition(":")[0]), name)))
