"""The GPUs that people have, and what runs on each. A GPU goes by its target, such as sm_90."""

import enum
import functools
from collections.abc import Iterable, Iterator, Sequence

from recipe_gen.model import toolkits
from recipe_gen.model.toolkits import AmdGpu
from recipe_gen.runtime.archs import Arch, is_ptx
from recipe_gen.runtime.gpucode import coverage
from recipe_gen.runtime.gpucode.coverage import Fit, KernelFault, is_amd
from recipe_gen.runtime.gpucode.library import Fatbin, kernels_in


class Support(enum.IntEnum):
    """What a GPU finds to run, worst first."""

    NONE = enum.auto()
    PTX_ONLY = enum.auto()
    NATIVE = enum.auto()

    @property
    def label(self) -> str:
        return {Support.NONE: "none", Support.PTX_ONLY: "PTX only", Support.NATIVE: "native"}[self]


@functools.cache
def product_name(target: str) -> str:
    """Such as H100."""
    if is_amd(target):
        return toolkits.amd_gpus().get(target, AmdGpu(target)).name
    arch = Arch.named(target).plain
    return next((gpu.name for gpu in toolkits.gpus() if gpu.arch == arch), f"arch {arch}")


def grid_columns(targets: set[str]) -> list[str]:
    """The GPUs that the report shows for a package with these targets."""
    nvidia = [f"sm_{gpu.arch.code}" for gpu in toolkits.gpus() if gpu.shown]
    amd = list(toolkits.amd_gpus())
    if not any(map(is_amd, targets)):
        return nvidia
    if all(map(is_amd, targets)):
        return amd
    return nvidia + amd


def sort_targets(targets: Iterable[str]) -> list[str]:
    """NVIDIA's machine code, then its PTX, then AMD's code, each from the oldest arch."""
    targets = list(targets)
    nvidia = [target for target in targets if not is_amd(target)]
    nvidia.sort(key=lambda target: (is_ptx(target), Arch.named(target)))
    amd = sorted(filter(is_amd, targets), key=lambda target: (len(target), target))
    return nvidia + amd


def nvidia_code(fatbins: Sequence[Fatbin]) -> list[Fatbin]:
    return [fatbin for fatbin in fatbins if not any(map(is_amd, fatbin.images))]


def _amd_code(fatbins: Sequence[Fatbin]) -> list[Fatbin]:
    """A generic arch, such as gfx11-generic, stands for its members."""
    expanded = []
    for fatbin in fatbins:
        if any(map(is_amd, fatbin.images)):
            gpus = toolkits.amd_gpus()
            members = [target for target, gpu in gpus.items() if gpu.generic in fatbin.images]
            expanded.append(Fatbin.from_targets([*fatbin.images, *members]))
    return expanded


def code_for_vendor(fatbins: Sequence[Fatbin], target: str) -> list[Fatbin]:
    return _amd_code(fatbins) if is_amd(target) else nvidia_code(fatbins)


def support(fatbin: Fatbin, gpu: str) -> Support:
    fit = coverage.select(fatbin, gpu).fit
    if fit is Fit.NONE:
        return Support.NONE
    if fit is Fit.PTX:
        return Support.PTX_ONLY
    return Support.NATIVE


def working_kernels(fatbin: Fatbin, gpu: str) -> frozenset[str]:
    images = [image for image in coverage.select(fatbin, gpu).images if image]
    present = kernels_in(images) & fatbin.kernels
    return present.difference(*(image.empty for image in images))


def worst_support(
    fatbins: Sequence[Fatbin], gpus: Sequence[str], dispatched: Sequence[str]
) -> Iterator[tuple[Support, int]]:
    """For each GPU, the worst support in any of the fatbins, and how many have only that.

    A fatbin with an absent or empty kernel counts as having no support.
    """
    nvidia_gpus = [gpu for gpu in gpus if not is_amd(gpu)]
    broken = {
        (id(gap.fatbin), gap.target)
        for gap in coverage.gaps(nvidia_code(fatbins), nvidia_gpus, dispatched)
        if gap.kind in (KernelFault.ABSENT, KernelFault.EMPTY)
    }
    for gpu in gpus:
        levels = [
            Support.NONE if (id(fatbin), gpu) in broken else support(fatbin, gpu)
            for fatbin in coverage.needed_on(gpu, code_for_vendor(fatbins, gpu), dispatched)
        ]
        if levels:
            yield min(levels), levels.count(min(levels))
        else:
            yield Support.NONE, len(fatbins)
