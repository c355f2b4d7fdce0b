"""The variants of a debian/ folder. A release of Debian has one CUDA toolkit, and it has ROCm."""

import dataclasses

from recipe_gen.errors import InputError
from recipe_gen.model import archs, matrix, toolkits
from recipe_gen.model.manifest import Manifest
from recipe_gen.model.variant import Variant


def _with_debians_cuda(manifest: Manifest, flags: matrix.Flags) -> matrix.Flags:
    if flags.cuda or not manifest.debian.cuda:
        return flags
    has_cpu_variant = None in map(toolkits.toolkit_named, manifest.matrix.cuda)
    if has_cpu_variant:
        return flags._replace(cuda=["none", manifest.debian.cuda])
    return flags._replace(cuda=[manifest.debian.cuda])


def _with_amd_archs_apart(flags: matrix.Flags) -> matrix.Flags:
    """--arch may name NVIDIA's and AMD's archs in one list."""
    nvidia_archs, amd_archs = archs.split_by_vendor(flags.archs or "")
    if not amd_archs:
        return flags
    return flags._replace(archs=nvidia_archs or None, rocm_archs=amd_archs)


def _with_one_platform(manifest: Manifest, flags: matrix.Flags) -> matrix.Flags:
    platforms = matrix.platforms(flags.over(manifest.matrix).platform)
    linux_platforms = [name for name in platforms if "linux" in name]
    if not linux_platforms or (flags.platform and len(platforms) > 1):
        raise InputError("a debian/ folder is for one Linux platform. Choose it with --platform.")
    return flags._replace(platform=linux_platforms[:1])


def resolve(manifest: Manifest, flags: matrix.Flags) -> list[Variant]:
    flags = _with_debians_cuda(manifest, flags)
    flags = _with_amd_archs_apart(flags)
    flags = _with_one_platform(manifest, flags)

    # Debian has no separate toolkit for Jetson, and its torch publishes no arch list.
    without_jetson = manifest.model_copy(
        update={"matrix": manifest.matrix.model_copy(update={"jetson": False})}
    )
    variants = [
        matrix.with_env_and_modules(manifest, dataclasses.replace(variant, follows_torch=False))
        for variant in matrix.cpu_and_cuda(without_jetson, flags)
    ]
    cpu = [variant for variant in variants if variant.backend == "cpu"]
    cuda = [variant for variant in variants if variant.backend == "cuda"]
    return [*cpu, *cuda[:1], *matrix.rocm(manifest, flags)]
