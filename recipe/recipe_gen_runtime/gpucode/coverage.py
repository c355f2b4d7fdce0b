"""Judges each kernel on each promised target. The op test, `audit` and `exec` all ask here."""

from __future__ import annotations

import fnmatch
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..archs import Arch, is_ptx, serving
from . import names
from .kernels import IDLES, PRINTS, Image
from .units import Images, Unit, names_in

# What a unit offers for a target, worst first. RELINKED: the driver has to link it. NARROWER: code
# like sm_100a, which leaves out the later GPUs that sm_100 serves.
OFFERS = ("none", "PTX", "relinked", "older", "narrower", "exact")
NONE, PTX, RELINKED, OLDER, NARROWER, EXACT = OFFERS
# What may be wrong with a kernel in it. DOUBTFUL: it is empty, and probably never launched.
ABSENT, EMPTIED, DOUBTFUL = "absent", "emptied", "doubtful"
_MOSTLY = 0.9  # where so many kernels work, one that works nowhere was probably written so
_EVERY_ARCH = 10
_MANY = 10  # where so many of its kind work on a GPU, the host probably chooses among them


class Gap(NamedTuple):
    unit: Unit
    target: str
    kind: str
    kernels: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _choose(held: frozenset[str], target: str) -> tuple[str, str | None]:
    if target.startswith("gfx"):
        return EXACT if target in held else NONE, None
    wanted = Arch.named(target)
    # Any code may serve a GPU. A promise of PTX, or of a suffix, is kept only by code of its kind.
    fitting = [
        own
        for own in held
        if is_ptx(own) or not is_ptx(target)
        if Arch.named(own).suffix == wanted.suffix or not (wanted.suffix or is_ptx(target))
    ]
    if (taken := serving(fitting, wanted.plain)) is None:
        return NONE, None
    arch = Arch.named(taken)
    is_exact = arch.chip == wanted.chip or arch.suffix == "f"
    offer = PTX if is_ptx(taken) != is_ptx(target) else EXACT if is_exact else OLDER
    if offer == EXACT and arch.suffix == "a" != wanted.suffix and arch.major >= 10:
        wider = serving((own for own in fitting if not own.endswith("a")), wanted)
        offer = EXACT if arch.is_embedded or (wider and not is_ptx(wider)) else NARROWER
    return offer, taken


def _take(images: Images, target: str) -> tuple[str, list[Image | None]]:
    kind, taken = _choose(frozenset(images), target)
    return kind, [images[taken]] if taken else []


def offer(unit: Unit, target: str) -> tuple[str, list[Image | None]]:
    """What the driver finds for a target, and the code that it then runs."""
    kind, code = _take(unit.images, target)
    if code and all(code) and not names_in(code) & unit.kernels:
        return NONE, []  # as after a device link for an arch that its objects lack
    if kind != NONE or not unit.parts:
        return kind, code
    parts = unit.parts
    if is_ptx(target):  # NVIDIA's device runtime has machine code for every arch below its PTX
        parts = [part for part in parts if len(part) < _EVERY_ARCH or not any(map(is_ptx, part))]
    taken = [_take(part, target) for part in parts or unit.parts]
    kinds = [kind for kind, _ in taken] + [RELINKED] * (not is_ptx(target))
    worst = min(kinds, key=OFFERS.index)
    return worst, [image for _, code in taken for image in code if worst != NONE]


def _working(unit: Unit) -> set[str]:
    images = (image for images in (unit.images, *unit.parts) for image in images.values() if image)
    return {name for image in images for name in image.kernels.difference(image.empty)}


def _variant(kernel: str, gpu: Arch) -> tuple[str, ...]:
    """Its family, and those of its types that are too new for the GPU."""
    return (names.family(kernel), *(t for t in names.dtypes(kernel) if gpu < names.DTYPES[t][1]))


class _Library:
    """Tells a kernel that is missing by accident from one that is left out on purpose."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.units = units
        self._variants: dict[str, Counter[tuple[str, ...]]] = {}
        self.working = set().union(*map(_working, units))
        self.families = set(map(names.family, self.working))
        every = frozenset().union(*(unit.kernels for unit in units))
        self.newest = max(Arch.named(target) for unit in units for target in unit.targets)
        self.mostly_works = len(self.working & every) >= _MOSTLY * len(every)

    def variants(self, target: str) -> Counter[tuple[str, ...]]:
        """How many kernels of each variant work there."""
        if target not in self._variants:
            code = (image for unit in self.units for image in offer(unit, target)[1] if image)
            working = (name for image in code for name in image.kernels.difference(image.empty))
            self._variants[target] = Counter(_variant(name, Arch.named(target)) for name in working)
        return self._variants[target]

    def kind(self, kernel: str, emptiness: str | None, target: str) -> str | None:
        gpu = Arch.named(target).plain
        family, own_arch = names.family(kernel), names.arch(kernel)
        works_elsewhere = kernel in self.working
        if emptiness and family.startswith(("cub::", "thrust::")):
            return None  # they launch whatever they are given, also a destructor that does nothing
        if own_arch and self.working and (works_elsewhere or own_arch.chip != gpu.chip):
            return None  # chosen by arch, as in cutlass
        if emptiness is None:
            return ABSENT
        if works_elsewhere or own_arch:
            return DOUBTFUL if self.variants(target)[_variant(kernel, gpu)] >= _MANY else EMPTIED
        if emptiness in (IDLES, PRINTS):
            return None
        if family in self.families:  # a case that its template rules out, unless the arch did
            needs = (names.DTYPES[dtype][1] for dtype in names.dtypes(kernel))
            return EMPTIED if any(self.newest < arch for arch in needs) else None
        return DOUBTFUL if self.mostly_works else EMPTIED


def gaps(
    units: Sequence[Unit], targets: Sequence[str], dispatched: Sequence[str] = ()
) -> Iterator[Gap]:
    """`dispatched` has patterns for the kernels that the host launches only where they work."""
    library = None
    for target in targets:
        for unit in units:
            kind, code = offer(unit, target)
            if kind != EXACT:
                yield Gap(unit, target, kind, unit.kernels)
            if not code or None in code:
                continue
            lacking: dict[str, str | None] = dict.fromkeys(unit.kernels - names_in(code))
            lacking.update(item for image in code if image for item in image.empty.items())
            found: dict[str | None, set[str]] = {}
            for kernel in unit.kernels.intersection(lacking):
                library = library or _Library(units)
                if not any(fnmatch.fnmatchcase(names.family(kernel), p) for p in dispatched):
                    verdict = library.kind(kernel, lacking[kernel], target)
                    found.setdefault(verdict, set()).add(kernel)
            yield from (Gap(unit, target, k, frozenset(own)) for k, own in found.items() if k)


def together(units: Sequence[Unit], found: Sequence[Gap]) -> list[Gap]:
    """The gaps of a library whose files have archs of their own: only the best offer counts."""
    short: dict[str, list[str]] = {}
    for gap in found:
        short.setdefault(gap.target, []).extend([gap.kind] * (gap.kind in OFFERS))
    best = {
        t: max(kinds, key=OFFERS.index) for t, kinds in short.items() if len(kinds) == len(units)
    }
    return [gap for gap in found if gap.kind not in OFFERS or gap.kind == best.get(gap.target)]
