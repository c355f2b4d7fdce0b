"""Resolves a manifest and the command line into the variants to build."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recipe_gen.errors import InputError
from recipe_gen.model import archs, environment, modules, targets, toolkits, windows
from recipe_gen.model.conditions import ALWAYS, any_of
from recipe_gen.model.manifest import Floors, Manifest, Matrix, PerVariant
from recipe_gen.model.toolkits import Toolkit, Torch, release, short, toolkit_named
from recipe_gen.model.variant import Variant
from recipe_gen.runtime.archs import Arch

FOLLOW_TORCH = "torch"  # in place of an arch list
_FOLLOWED_SINCE = (2, 10)  # conda-forge's first torch to set CF_TORCH_CUDA_ARCH_LIST


class Flags(NamedTuple):
    """The command line's choices, which replace those of the manifest's [matrix]."""

    cuda: list[str] | None = None
    python: list[str] | None = None
    platform: list[str] | None = None
    torch: str | None = None
    archs: str | None = None
    rocm_archs: str | None = None

    def over(self, matrix: Matrix) -> Matrix:
        return matrix.model_copy(update={k: v for k, v in self._asdict().items() if v is not None})


def _for(toolkit: Toolkit | None, value: PerVariant | None) -> str | None:
    if not isinstance(value, dict):
        return value
    given = {(t.version if (t := toolkit_named(key)) else "None"): v for key, v in value.items()}
    return given.get(toolkit.version if toolkit else "None")


def check_floor(what: str, version: str, floor: str | None) -> None:
    if floor and release(version, what) < release(floor, what):
        raise InputError(
            f"{what} {version} is below the project's floor, {floor}. "
            f"Choose {floor} or later, or lower `floors.{what.lower()}` in the manifest."
        )


def arch_floor(floors: Floors) -> Arch | None:
    return None if floors.arch is None else archs.parse(floors.arch).native[0].plain


def platforms(names: Sequence[str]) -> list[str]:
    chosen = set(map(targets.platform_named, names))
    return [platform for platform in toolkits.PLATFORMS if platform in chosen]


def pythons(manifest: Manifest) -> tuple[str, ...]:
    for version in manifest.matrix.python:
        if not (3, 8) <= release(version, "Python") < (4, 0):
            raise InputError(f"Python {version} is not supported. Expected 3.8 or a later 3.x.")
        check_floor("Python", version, manifest.floors.python)
    return tuple(sorted(set(map(short, manifest.matrix.python)), key=release))


def _torch(manifest: Manifest, matrix: Matrix, toolkit: Toolkit | None) -> Torch | None:
    version = _for(toolkit, matrix.torch)
    if version is None and manifest.links_torch:
        which = f"CUDA {toolkit.version}" if toolkit else "the CPU variant"
        raise InputError(
            f"the project links torch, but no torch version is given for {which}. "
            "Pass --torch, or set `matrix.torch` in the manifest."
        )
    return None if version is None else toolkits.torch(version)


def _gcc_ceiling(matrix: Matrix, toolkit: Toolkit | None, torch: Torch | None) -> str | None:
    """The newest gcc that torch and the project accept, if either has a say."""
    own = _for(toolkit, matrix.gcc)
    if own is not None and not (own.isascii() and own.isdigit() and len(own) < 3):
        raise InputError(f'`matrix.gcc` is {own[:40]!r}. Expected a major version, like "13".')
    ceilings = [int(own)] if own else []
    if torch and toolkit and toolkit.version in torch.gcc_max:
        ceilings.append(torch.gcc_max[toolkit.version])
    if ceilings and toolkit:
        ceilings.append(toolkit.gcc[1])
    return str(min(ceilings)) if ceilings else None


def _for_torch_on_windows(manifest: Manifest, matrix: Matrix, asked: Toolkit) -> Toolkit:
    """torch's own release, unless the project cannot use it or has a variant for it already."""
    toolkit, floor = windows.toolkit_for_torch(asked), manifest.floors.cuda
    is_too_old = floor is not None and release(toolkit.version) < release(floor)
    if is_too_old or toolkit in map(toolkit_named, matrix.cuda):
        return asked
    return toolkit


def _variants(
    manifest: Manifest, matrix: Matrix, platform: str, toolkit: Toolkit | None
) -> Iterator[Variant]:
    # A project that does not link torch may still ask for a list that some torch accepts.
    allowlist = _torch(manifest, matrix, toolkit)
    torch = allowlist if manifest.links_torch else None
    text = _for(toolkit, matrix.archs)
    if toolkit and torch and platform == "win-64":
        toolkit = _for_torch_on_windows(manifest, matrix, toolkit)
    pinning = toolkit.pinning if toolkit else toolkits.cpu_pinning()
    ceiling = _gcc_ceiling(matrix, toolkit, torch) if platform.startswith("linux") else None
    pinning = dataclasses.replace(pinning, gcc=ceiling or pinning.gcc)
    variant = Variant(platform, pinning, toolkit, torch=torch, gcc_ceiling=ceiling)
    if toolkit is None:
        yield variant
        return

    check_floor("CUDA", toolkit.version, manifest.floors.cuda)
    follows = text is not None and text.strip().lower() == FOLLOW_TORCH
    if follows and not (torch and release(torch.version, "torch") >= _FOLLOWED_SINCE):
        raise InputError(
            "torch's own arch list can be followed only by a project that links torch 2.10 or "
            "later. Set `requirements.links-torch` and `matrix.torch`, or give a list."
        )
    asked = None if text is None or follows else archs.parse(text)
    limits = targets.Limits(toolkit, platform, allowlist, arch_floor(manifest.floors))
    if asked and platform != "linux-aarch64" and "linux-aarch64" in platforms(matrix.platform):
        asked = targets.by_kind(asked, embedded=False) or asked  # Jetson's archs are for Arm alone
    chosen = targets.choose(limits, asked)
    # Before CUDA 13, a build for Arm servers does not run on Jetson, whatever code it holds.
    is_split = platform == "linux-aarch64" and release(toolkit.version) < (13, 0)
    has_own_build = is_split and matrix.jetson and toolkit.has_jetson_build
    usual = (
        targets.by_kind(chosen, embedded=False)
        if has_own_build or (is_split and not asked)
        else chosen
    )
    variant = dataclasses.replace(variant, archs=usual or chosen, follows_torch=follows)
    yield variant
    if has_own_build:
        if (own := targets.by_kind(chosen, embedded=True)) is None:
            raise InputError(
                "`matrix.jetson` is on, but no arch in the list is a Jetson's. Add 8.7."
            )
        yield dataclasses.replace(
            variant, archs=own, jetson=True, pinning=toolkits.for_jetson(pinning)
        )


def _until(toolkit: Toolkit, others: Sequence[Toolkit]) -> tuple[int, int]:
    """A variant serves the later releases of its major, up to the next that has its own."""
    own = release(toolkit.version)
    later = [found for other in others if (found := release(other.version)) > own]
    return min([*later, toolkits.end_of_major(own[0])])


def configured(manifest: Manifest, variant: Variant) -> Variant:
    variant = dataclasses.replace(variant, env=environment.variables(manifest.switches, variant))
    return dataclasses.replace(variant, modules=modules.of(manifest, variant))


def rocm(manifest: Manifest, flags: Flags) -> list[Variant]:
    """The ROCm variant, if there is one."""
    matrix = flags.over(manifest.matrix)
    if matrix.rocm_archs is None:
        return []
    platform, amd = platforms(matrix.platform)[0], archs.parse_amd(matrix.rocm_archs)
    return [configured(manifest, Variant(platform, toolkits.cpu_pinning(), amd_archs=amd))]


def cpu_and_cuda(manifest: Manifest, flags: Flags) -> list[Variant]:
    """For each platform the CPU first, then by CUDA version."""
    matrix = flags.over(manifest.matrix)
    named = list(map(toolkit_named, matrix.cuda))
    by_release = {release(toolkit.version): toolkit for toolkit in named if toolkit}
    cudas = [by_release[key] for key in sorted(by_release)]
    cpu: list[Toolkit | None] = [None] if None in named else []
    found = []
    for platform in platforms(matrix.platform):
        for toolkit in cpu if platform.startswith("osx") else [*cpu, *cudas]:
            until = _until(toolkit, cudas) if toolkit else None
            for variant in _variants(manifest, matrix, platform, toolkit):
                found.append(dataclasses.replace(variant, until=until))
    skip = any_of(*manifest.build.skip)
    kept = [variant for variant in found if variant.remainder(skip) != ALWAYS]
    if not kept:
        raise InputError(
            "nothing is left to build: `build.skip` covers every variant, or there is only macOS, "
            'which needs "none" in `matrix.cuda`.'
        )
    return [configured(manifest, variant) for variant in kept]
