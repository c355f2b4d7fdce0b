"""The GPUs that people have, and what each finds in a package. One goes by its target, as sm_90."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from recipe_gen.model import toolkits
from recipe_gen.model.toolkits import AmdGpu
from recipe_gen.runtime.archs import Arch
from recipe_gen.runtime.gpucode import coverage
from recipe_gen.runtime.gpucode.units import Unit, names_in

NONE, PTX, NATIVE = "none", "PTX only", "native"
WORST_FIRST = (NONE, PTX, NATIVE)


def is_amd(target: str) -> bool:
    return target.startswith("gfx")


@functools.cache
def name_of(gpu: str) -> str:
    if is_amd(gpu):
        return toolkits.amd_gpus().get(gpu, AmdGpu(gpu)).name
    arch = Arch.named(gpu).plain
    return next((known.name for known in toolkits.gpus() if known.arch == arch), f"arch {arch}")


def shown(targets: set[str]) -> list[str]:
    """The GPUs that the grid has for a package with these targets."""
    amd = set(filter(is_amd, targets))
    nvidia = [f"sm_{gpu.arch.code}" for gpu in toolkits.gpus() if gpu.shown]
    if not amd:
        return nvidia
    return [*(nvidia if targets - amd else []), *toolkits.amd_gpus()]


def ordered(targets: Iterable[str]) -> list[str]:
    def key(t: str) -> tuple[int, Arch, str]:
        return (len(t), Arch(0, 0), t) if is_amd(t) else (not t.startswith("sm_"), Arch.named(t), t)

    return sorted(targets, key=key)


def for_vendor(units: Sequence[Unit], target: str) -> list[Unit]:
    """The code for that target's vendor. One of AMD's generic archs stands for its members."""
    own = [unit for unit in units if any(map(is_amd, unit.images)) == is_amd(target)]
    if not is_amd(target):
        return own
    gpus = toolkits.amd_gpus().items()
    return [
        Unit({**unit.images, **{name: None for name, gpu in gpus if gpu.generic in unit.images}})
        for unit in own
    ]


def of_unit(unit: Unit, gpu: str) -> tuple[str, frozenset[str]]:
    """What runs, and which of its kernels work."""
    offer, code = coverage.offer(unit, gpu)
    empty = (kernel for image in code if image for kernel in image.empty)
    working = (names_in(code) & unit.kernels).difference(empty)
    return {coverage.NONE: NONE, coverage.PTX: PTX}.get(offer, NATIVE), working


def of_binary(
    units: Sequence[Unit], gpus: Sequence[str], dispatched: Sequence[str]
) -> Iterator[tuple[str, int]]:
    """For each GPU the worst that any kernel is offered, and how many fatbins offer only that."""
    nvidia = [gpu for gpu in gpus if not is_amd(gpu)]
    gaps = coverage.gaps(for_vendor(units, "sm_"), nvidia, dispatched)
    broken = {(id(g.unit), g.target) for g in gaps if g.kind in (coverage.ABSENT, coverage.EMPTIED)}
    for gpu in gpus:
        own = for_vendor(units, gpu)
        each = [NONE if (id(unit), gpu) in broken else of_unit(unit, gpu)[0] for unit in own]
        each = each or [NONE] * len(units)
        worst = min(each, key=WORST_FIRST.index, default=NONE)
        yield worst, each.count(worst)
