"""Judges each kernel on each expected target. The op test, `audit` and `exec` all ask here."""

from __future__ import annotations

import enum
import fnmatch
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..archs import Arch, is_ptx, serving
from . import names
from .kernels import Emptiness, Image
from .library import Fatbin, Images, kernels_in

# Where this share of a library's kernels work, one that works nowhere was probably written so.
_MOSTLY_WORKING = 0.9
# Where so many instances of a template work on a GPU, the host probably chooses among them.
_MANY_INSTANCES = 10
# NVIDIA's device runtime has PTX, and machine code for every arch below it: at least so many.
_DEVICE_RUNTIME_TARGETS = 10


class Fit(enum.IntEnum):
    """How well a fatbin's code fits a target, worst first."""

    NONE = enum.auto()
    PTX = enum.auto()  # the driver has to compile it
    RELINKED = enum.auto()  # the driver has to link it
    OLDER = enum.auto()  # machine code for an older arch runs
    NARROWER = enum.auto()  # like sm_100a, which leaves out the later GPUs that sm_100 serves
    EXACT = enum.auto()


class KernelFault(enum.Enum):
    ABSENT = enum.auto()
    EMPTY = enum.auto()
    EMPTY_BUT_UNUSED = enum.auto()  # it is probably never launched there


class Gap(NamedTuple):
    """Where a fatbin falls short of a target: as a whole, or in certain kernels."""

    fatbin: Fatbin
    target: str
    kind: Fit | KernelFault
    kernels: frozenset[str]


class Selection(NamedTuple):
    """What the driver finds in a fatbin for a target."""

    fit: Fit
    images: list[Image | None]  # the code that it then runs


def is_amd(target: str) -> bool:
    return target.startswith("gfx")


def _may_stand_for(candidate: str, target: str) -> bool:
    """Any code may serve a GPU, but PTX or a suffix is served only by code of the same kind."""
    suffix = Arch.named(target).suffix
    has_same_suffix = Arch.named(candidate).suffix == suffix
    if is_ptx(target):
        return is_ptx(candidate) and has_same_suffix
    return has_same_suffix or not suffix


def _leaves_out_family(chosen: Arch, wanted: Arch, candidates: list[str]) -> bool:
    """Whether `a` code stands in for code that later GPUs of the family could have run too."""
    if chosen.suffix != "a" or wanted.suffix == "a" or chosen.major < 10 or chosen.is_embedded:
        return False
    wider = serving([name for name in candidates if Arch.named(name).suffix != "a"], wanted)
    return wider is None or is_ptx(wider)


@functools.lru_cache(maxsize=4096)
def _choose(available: frozenset[str], target: str) -> tuple[Fit, str | None]:
    """The fit, and which of the available targets the driver takes."""
    if is_amd(target):
        return (Fit.EXACT if target in available else Fit.NONE), None
    wanted = Arch.named(target)
    candidates = [name for name in available if _may_stand_for(name, target)]
    chosen = serving(candidates, wanted.plain)
    if chosen is None:
        return Fit.NONE, None
    if is_ptx(chosen) and not is_ptx(target):
        return Fit.PTX, chosen
    arch = Arch.named(chosen)
    if arch.chip != wanted.chip and arch.suffix != "f":
        return Fit.OLDER, chosen
    if _leaves_out_family(arch, wanted, candidates):
        return Fit.NARROWER, chosen
    return Fit.EXACT, chosen


def _select_image(images: Images, target: str) -> Selection:
    fit, chosen = _choose(frozenset(images), target)
    return Selection(fit, [images[chosen]] if chosen else [])


def _is_device_runtime(images: Images) -> bool:
    return len(images) >= _DEVICE_RUNTIME_TARGETS and any(map(is_ptx, images))


def _select_by_relinking(inputs: Sequence[Images], target: str) -> Selection:
    """The driver needs code from every input, so the worst of them decides."""
    if is_ptx(target):
        inputs = [images for images in inputs if not _is_device_runtime(images)] or inputs
    selections = [_select_image(images, target) for images in inputs]
    fit = min(selection.fit for selection in selections)
    if fit is Fit.NONE:
        return Selection(fit, [])
    if not is_ptx(target):
        fit = min(fit, Fit.RELINKED)
    return Selection(fit, [image for selection in selections for image in selection.images])


def select(fatbin: Fatbin, target: str) -> Selection:
    fit, images = _select_image(fatbin.images, target)
    is_readable = bool(images) and None not in images
    if is_readable and not kernels_in(images) & fatbin.kernels:
        return Selection(Fit.NONE, [])  # as after a device link for an arch that its objects lack
    if fit is Fit.NONE and fatbin.link_inputs:
        return _select_by_relinking(fatbin.link_inputs, target)
    return Selection(fit, images)


def _template_key(kernel: str, gpu: Arch) -> tuple[str, ...]:
    """Instances of a template count as alike unless a dtype is too new for the GPU."""
    return (names.family(kernel), *names.dtypes_too_new(kernel, gpu))


class _KernelJudge:
    """Tells a kernel that is missing by accident from one that is left out on purpose."""

    def __init__(self, fatbins: Sequence[Fatbin]) -> None:
        self._fatbins = fatbins
        self._working: set[str] = set()  # on any target
        for fatbin in fatbins:
            for images in (fatbin.images, *fatbin.link_inputs):
                self._working.update(*(image.working for image in images.values() if image))
        self._working_families = set(map(names.family, self._working))
        launchable = frozenset().union(*(fatbin.kernels for fatbin in fatbins))
        self._mostly_works = len(self._working & launchable) >= _MOSTLY_WORKING * len(launchable)
        self._newest_arch = max(Arch.named(name) for fatbin in fatbins for name in fatbin.targets)
        self._instances: dict[str, Counter[tuple[str, ...]]] = {}  # by target

    def _working_instances(self, kernel: str, target: str) -> int:
        """How many kernels like this one work on the target."""
        gpu = Arch.named(target)
        if target not in self._instances:
            self._instances[target] = Counter()
            for fatbin in self._fatbins:
                for image in filter(None, select(fatbin, target).images):
                    keys = (_template_key(name, gpu) for name in image.working)
                    self._instances[target].update(keys)
        return self._instances[target][_template_key(kernel, gpu.plain)]

    def _is_for_another_arch(self, kernel: str, target: str) -> bool:
        """Whether the host chooses it by the arch in its name, as in cutlass."""
        named_arch = names.arch(kernel)
        if not named_arch or not self._working:
            return False
        return kernel in self._working or named_arch.chip != Arch.named(target).chip

    def fault(self, kernel: str, emptiness: Emptiness | None, target: str) -> KernelFault | None:
        """For a kernel that is empty on the target, or with no `emptiness` absent."""
        if self._is_for_another_arch(kernel, target):
            return None
        if emptiness is None:
            return KernelFault.ABSENT
        family = names.family(kernel)
        if family.startswith(("cub::", "thrust::")):
            return None  # they launch whatever they are given, also a destructor that does nothing
        if kernel in self._working or names.arch(kernel):
            if self._working_instances(kernel, target) >= _MANY_INSTANCES:
                return KernelFault.EMPTY_BUT_UNUSED
            return KernelFault.EMPTY
        # From here on, it works on no target at all.
        if emptiness in (Emptiness.RETURNS_WITHOUT_PARAMETERS, Emptiness.PRINTS):
            return None
        if family in self._working_families:  # its template rules it out, unless the archs did
            return KernelFault.EMPTY if names.dtypes_too_new(kernel, self._newest_arch) else None
        return KernelFault.EMPTY_BUT_UNUSED if self._mostly_works else KernelFault.EMPTY


def _suspect_kernels(fatbin: Fatbin, images: list[Image | None]) -> dict[str, Emptiness | None]:
    """The launchable kernels that are empty in these images, and with None those that they lack."""
    if not images or None in images:
        return {}
    suspects: dict[str, Emptiness | None] = dict.fromkeys(fatbin.kernels - kernels_in(images))
    for image in filter(None, images):
        suspects.update(image.empty)
    return {kernel: state for kernel, state in suspects.items() if kernel in fatbin.kernels}


def _is_dispatched(kernel: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(names.family(kernel), pattern) for pattern in patterns)


def _is_for_its_own_archs(fatbin: Fatbin, dispatched: Sequence[str]) -> bool:
    """Whether each kernel is declared so, or is named after the `a` arch that it is built for."""

    def is_named_after_its_arch(kernel: str) -> bool:
        named = names.arch(kernel)
        archs = map(Arch.named, fatbin.targets)
        return named is not None and all(a.suffix == "a" and a.chip == named.chip for a in archs)

    return bool(fatbin.kernels) and all(
        _is_dispatched(kernel, dispatched) or is_named_after_its_arch(kernel)
        for kernel in fatbin.kernels
    )


def needed_on(target: str, fatbins: Sequence[Fatbin], dispatched: Sequence[str]) -> list[Fatbin]:
    """Leaves out those with kernels only for other archs, if any code remains for the target."""

    def runs(fatbin: Fatbin) -> bool:
        return select(fatbin, target).fit is not Fit.NONE

    if not any(map(runs, fatbins)):
        return list(fatbins)
    return [f for f in fatbins if runs(f) or not _is_for_its_own_archs(f, dispatched)]


def gaps(
    fatbins: Sequence[Fatbin], targets: Sequence[str], dispatched: Sequence[str] = ()
) -> Iterator[Gap]:
    """`dispatched` has patterns for the kernels that the host launches only where they work."""
    judge = None  # slow to make, and most libraries need none
    for target in targets:
        for fatbin in needed_on(target, fatbins, dispatched):
            fit, images = select(fatbin, target)
            if fit is not Fit.EXACT:
                yield Gap(fatbin, target, fit, fatbin.kernels)
            faulty: dict[KernelFault, set[str]] = {}
            for kernel, emptiness in _suspect_kernels(fatbin, images).items():
                if _is_dispatched(kernel, dispatched):
                    continue
                judge = judge or _KernelJudge(fatbins)
                if fault := judge.fault(kernel, emptiness, target):
                    faulty.setdefault(fault, set()).add(kernel)
            for fault, kernels in faulty.items():
                yield Gap(fatbin, target, fault, frozenset(kernels))


def for_mixed_archs(fatbins: Sequence[Fatbin], all_gaps: Sequence[Gap]) -> list[Gap]:
    """The gaps that count where each file has archs of its own: only a target's best fit does."""
    targets = {gap.target for gap in all_gaps}
    best = {target: max(select(fatbin, target).fit for fatbin in fatbins) for target in targets}
    return [
        gap for gap in all_gaps if isinstance(gap.kind, KernelFault) or gap.kind is best[gap.target]
    ]
