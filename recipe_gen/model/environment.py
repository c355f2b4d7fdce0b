"""What a variant's build is told: its variables, and the settings of the forced toolchain."""

from collections.abc import Sequence
from typing import Any

from recipe_gen.model import toolkits, windows
from recipe_gen.model.conditions import ALWAYS, NEVER, Entry
from recipe_gen.model.entries import Expand
from recipe_gen.model.manifest import Floors, Module, Switches
from recipe_gen.model.toolkits import release
from recipe_gen.model.variant import Variant
from recipe_gen.runtime.toolchain.context import linkage_flags


def arch_lists(switches: Switches, variant: Variant) -> dict[str, str]:
    if amd := variant.amd_archs:
        lists = dict.fromkeys(("AMDGPU_TARGETS", "GPU_TARGETS", "PYTORCH_ROCM_ARCH"), ";".join(amd))
        # hipcc itself reads the last two, and without them asks the machine.
        return lists | {"HCC_AMDGPU_TARGET": ",".join(amd), "HIP_PLATFORM": "amd"}
    return variant.archs.variables(switches.arch_lists) if variant.archs else {}


def shared(switches: Switches) -> dict[str, str]:
    """The variables that are the same in every variant."""
    only = {name: entries[0] for name, entries in switches.all.items() if len(entries) == 1}
    return {n: e.value for n, e in only.items() if e.when == ALWAYS and isinstance(e.value, str)}


def variables(switches: Switches, variant: Variant) -> tuple[tuple[str, Entry], ...]:
    """The rest, in order. The arch lists come first, so that a switch can be made of them."""
    lists, common = arch_lists(switches, variant), shared(switches)
    found = [] if variant.follows_torch else [(n, Entry(value)) for n, value in lists.items()]
    varying = [(name, entries) for name, entries in switches.all.items() if name not in common]
    for name, entries in [*varying, *getattr(switches, variant.backend).items()]:
        for entry in entries if name not in lists else ():
            value = (
                entry.value._replace(own=name) if isinstance(entry.value, Expand) else entry.value
            )
            if (when := variant.remainder(entry.when)) != NEVER:
                found.append((name, Entry(value, when)))
    return tuple(found)


def keeps_floor(floors: Floors, modules: Sequence[Module]) -> bool:
    """Whether a file's own flags may raise its floor. A floor in the manifest settles it."""
    return floors.arch is None or any(module.mixed_archs or module.archs for module in modules)


def forcing(
    parts: Sequence[str], switches: Switches, variant: Variant, keep_floor: bool
) -> dict[str, Any]:
    """The settings that recipe_gen.runtime.toolchain reads."""
    cuda, archs = variant.key if variant.toolkit else None, variant.archs
    standards: dict[int, tuple[int, int]] = {}
    for torch in toolkits.torches():
        standards.setdefault(int(torch.standard), release(torch.version))
    linkage = linkage_flags(cuda) if cuda else []
    parts = [p for p in parts if not (variant.is_windows and p in windows.LEFT_OUT_PARTS)]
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
        "torch_standards": [[*since, standard] for standard, since in standards.items()],
    }
