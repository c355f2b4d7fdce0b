"""A variant's environment variables, and its settings for the forced toolchain."""

from collections.abc import Sequence
from typing import Any

from recipe_gen.model import toolkits, windows
from recipe_gen.model.conditions import ALWAYS, Entry
from recipe_gen.model.entries import Expand
from recipe_gen.model.manifest import Floors, Module, Switches
from recipe_gen.model.toolkits import release
from recipe_gen.model.variant import Variant
from recipe_gen.runtime.toolchain.settings import linkage_flags


def arch_lists(switches: Switches, variant: Variant) -> dict[str, str]:
    """The variables that tell a build which GPUs to compile for."""
    if variant.amd_archs:
        amd_list = ";".join(variant.amd_archs)
        return {
            "AMDGPU_TARGETS": amd_list,
            "GPU_TARGETS": amd_list,
            "PYTORCH_ROCM_ARCH": amd_list,
            # hipcc itself reads these two, and without them asks the machine.
            "HCC_AMDGPU_TARGET": ",".join(variant.amd_archs),
            "HIP_PLATFORM": "amd",
        }
    if variant.archs:
        return variant.archs.variables(switches.arch_lists)
    return {}


def shared(switches: Switches) -> dict[str, str]:
    """The switches that are the same plain text in every variant."""
    values = {}
    for name, entries in switches.all.items():
        if len(entries) == 1 and entries[0].when == ALWAYS and isinstance(entries[0].value, str):
            values[name] = entries[0].value
    return values


def _unshared(switches: Switches, variant: Variant) -> list[tuple[str, list[Entry]]]:
    """Those of `switches.all` that vary, and then those of the variant's backend."""
    shared_names = shared(switches).keys()
    varying = [
        (name, entries) for name, entries in switches.all.items() if name not in shared_names
    ]
    by_backend = {"cpu": switches.cpu, "cuda": switches.cuda, "rocm": switches.rocm}
    return [*varying, *by_backend[variant.backend].items()]


def variables(switches: Switches, variant: Variant) -> tuple[tuple[str, Entry], ...]:
    """What a variant exports after the `shared` switches, in order.

    The arch lists come first, so that a switch can refer to them. No switch overrides one.
    """
    lists = arch_lists(switches, variant)
    exports = []
    if not variant.follows_torch:
        exports += [(name, Entry(value)) for name, value in lists.items()]
    for name, entries in _unshared(switches, variant):
        if name in lists:
            continue
        for entry in entries:
            value = entry.value
            if isinstance(value, Expand):
                value = value._replace(assigned_to=name)
            if variant.may_hold(entry.when):
                exports.append((name, Entry(value, variant.remainder(entry.when))))
    return tuple(exports)


def keeps_floor(floors: Floors, modules: Sequence[Module]) -> bool:
    """Whether the forced toolchain respects a minimum arch that a source file's flags imply.

    `floors.arch` overrides those, unless some module is declared to have archs of its own.
    """
    return floors.arch is None or any(module.mixed_archs or module.archs for module in modules)


def _torch_standards() -> list[list[int]]:
    """[major, minor, standard] for the first torch release that needs each C++ standard."""
    first_releases: dict[int, tuple[int, int]] = {}
    for torch in toolkits.torches():
        first_releases.setdefault(int(torch.standard), release(torch.version))
    return [[major, minor, standard] for standard, (major, minor) in first_releases.items()]


def forcing(
    parts: Sequence[str], switches: Switches, variant: Variant, keep_floor: bool
) -> dict[str, Any]:
    """The settings that recipe_gen.runtime.toolchain reads."""
    cuda = variant.toolkit.version if variant.toolkit else None
    archs = variant.archs
    linkage = linkage_flags(cuda) if cuda else []
    if variant.is_windows:
        parts = [part for part in parts if part not in windows.LEFT_OUT_PARTS]
    return {
        "parts": sorted(part.replace("-", "_") for part in set(parts)),
        "cuda": cuda,
        "archs": [arch.code for arch in archs.native] if archs else [],
        "ptx": [arch.code for arch in archs.ptx] if archs else [],
        "follows_torch": variant.follows_torch,
        "amd_archs": list(variant.amd_archs),
        "keep_floor": keep_floor,
        "nvcc_flags": linkage + switches.nvcc_flags,
        "cxx_flags": switches.cxx_flags,
        "torch_standards": _torch_standards(),
    }
