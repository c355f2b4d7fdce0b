"""Which archs a project's own compiler flags allow."""

import re

from recipe_gen.discovery.infer.analysis import Analysis
from recipe_gen.discovery.results import Extension, arch_codes
from recipe_gen.discovery.simulator import GPU_ARCH, REQUESTED_ARCHS
from recipe_gen.runtime.archs import Arch

_DEFAULT_FLOOR = Arch(6, 0)


def chooses_its_archs(extension: Extension) -> bool:
    """Whether its flags name archs, and not just the ones that the simulation asked for."""
    codes = arch_codes(extension.flags)
    return bool(codes) and codes != {arch.code for arch in REQUESTED_ARCHS.native}


def fixed_archs(extension: Extension, analysis: Analysis) -> list[Arch]:
    """Sorted. Empty if it follows the requested list, or the machine's GPU."""
    if not chooses_its_archs(extension):
        return []
    codes = [code for code in arch_codes(extension.flags) if re.fullmatch(r"\d{2,3}[af]?", code)]
    archs = sorted(map(Arch.named, codes))
    follows_gpu = analysis.build.asked_for_arch and {arch.plain for arch in archs} == {GPU_ARCH}
    return [] if follows_gpu else archs


def floor(analysis: Analysis) -> Arch | None:
    """The oldest arch that the project builds, if that is newer than the default floor."""
    with_kernels = [extension for extension in analysis.all_extensions if extension.cuda_sources]
    arch_lists = [fixed_archs(extension, analysis) for extension in with_kernels]
    oldest = analysis.arch_variables.floor
    if arch_lists and all(arch_lists):
        oldest = min(archs[0] for archs in arch_lists).plain
    return oldest if oldest and oldest > _DEFAULT_FLOOR else None


def _lacks_newer_archs(archs: list[Arch], analysis: Analysis) -> bool:
    if analysis.arch_variables.samples:  # the recipe sets the list
        return False
    newest = archs[-1]
    if newest.suffix == "a" and newest.plain not in archs:  # no later GPU runs that code
        return True
    another_takes_all = any(
        extension.cuda_sources and not chooses_its_archs(extension)
        for extension in analysis.extensions
    )
    return another_takes_all and newest < REQUESTED_ARCHS.native[-1]


def module_archs(extension: Extension, analysis: Analysis) -> str | None:
    """The module's `archs` in the manifest, if it has fewer than the package."""
    archs = fixed_archs(extension, analysis)
    if not archs:
        return None
    if extension.name in analysis.arch_conditions or _lacks_newer_archs(archs, analysis):
        return " ".join(map(str, archs))
    if archs[0].plain > (floor(analysis) or _DEFAULT_FLOOR):
        return f">={archs[0].plain}"
    return None
