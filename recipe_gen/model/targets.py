"""Chooses and checks arch lists: nvcc's set, within torch's, the platform's and the project's."""

from dataclasses import dataclass

from recipe_gen.errors import InputError
from recipe_gen.model import toolkits
from recipe_gen.model.archs import arch_list
from recipe_gen.model.toolkits import PLATFORMS, Toolkit, Torch
from recipe_gen.runtime.archs import Arch, ArchList


@dataclass(frozen=True)
class Limits:
    toolkit: Toolkit
    platform: str
    torch: Torch | None = None
    floor: Arch | None = None


def platform_named(name: str) -> str:
    if name.strip().lower() not in PLATFORMS:
        raise InputError(
            f"{name[:40]!r} is not a known platform. Choose from {', '.join(PLATFORMS)}."
        )
    return name.strip().lower()


def by_kind(archs: ArchList, embedded: bool) -> ArchList | None:
    """The archs that are Jetsons', or those that are not."""
    native = [arch for arch in archs.native if arch.is_embedded == embedded]
    return arch_list(native, set(native) & set(archs.ptx)) if native else None


def _objection(arch: Arch, limits: Limits) -> str | None:
    if arch not in limits.toolkit.archs:
        return f"CUDA {limits.toolkit.version} cannot compile for it"
    if limits.torch and arch not in limits.torch.archs:
        return f"torch {limits.torch.version} does not accept it"
    if limits.floor and arch < limits.floor:
        return f"the project's floor is {limits.floor}"
    for gpu in toolkits.gpus():
        if gpu.arch == arch.plain and arch.is_embedded and limits.platform != "linux-aarch64":
            return f"{gpu.name} exists only on linux-aarch64"
    return None


def _default(limits: Limits) -> ArchList:
    chosen: list[Arch] = []
    for gpu in toolkits.gpus():
        covered = any(arch.runs_on(gpu.arch) for arch in chosen)
        if (gpu.default or not (covered or gpu.arch.is_embedded)) and not _objection(
            gpu.arch, limits
        ):
            chosen.append(gpu.arch)
    if not chosen:
        torch = f" with torch {limits.torch.version}" if limits.torch else ""
        raise InputError(
            f"CUDA {limits.toolkit.version}{torch} has no arch at or above the project's floor, "
            f"{limits.floor}. Choose a newer release."
        )
    return arch_list(chosen)


def choose(limits: Limits, asked: ArchList | None = None) -> ArchList:
    """The list that was asked for, if every arch in it can be built, or else the default one."""
    toolkit, torch = limits.toolkit, limits.torch
    is_on_windows = limits.platform == "win-64" and not toolkit.needs_image
    if not (is_on_windows or limits.platform in toolkit.pinning.images):
        raise InputError(
            f"CUDA {toolkit.version} does not exist for {limits.platform}. Choose a newer one."
        )
    if torch and torch.standard not in toolkit.standards:
        raise InputError(
            f"torch {torch.version} needs C++{torch.standard}, which CUDA {toolkit.version} lacks. "
            "Choose a newer CUDA or an older torch."
        )
    if asked is None:
        return _default(limits)
    for arch in asked.native:
        if objection := _objection(arch, limits):
            valid = " ".join(str(a) for a in sorted(toolkit.archs) if not _objection(a, limits))
            raise InputError(
                f"arch {arch} cannot be built: {objection}.\n"
                f"  With CUDA {toolkit.version}, choose from: {valid or 'none; take a newer CUDA'}"
            )
        if arch.suffix == "f" and arch.plain in asked.native:
            raise InputError(f"nvcc refuses {arch.plain} together with {arch}. Keep one of them.")
    return asked
