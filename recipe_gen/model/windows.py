"""What a Windows variant does otherwise, and what it cannot do."""

import re
from collections.abc import Iterator, Sequence

from recipe_gen.model import conditions, toolkits
from recipe_gen.model.conditions import NEVER, UNIX, Condition, Entry, all_of
from recipe_gen.model.manifest import Build, Manifest
from recipe_gen.model.toolkits import Toolkit
from recipe_gen.model.variant import Variant

LEFT_OUT_PARTS = ("fast",)  # of the forced toolchain. They change only a build's cost.
_LINUX_LIBRARIES = ("cuda-driver", "libcufile", "nccl")  # cuda.lib comes with the runtime's headers
_DRIVER_FILES = {"libcuda.so": "nvcuda.dll", "libnvidia-ml.so": "nvml.dll"}


def is_among(variants: Sequence[Variant]) -> bool:
    return any(variant.is_windows for variant in variants)


def toolkit_for_torch(asked: Toolkit) -> Toolkit:
    """What a project that links torch is built with, in place of the release in its matrix."""
    return toolkits.toolkit(toolkits.torch_cudas_on_windows().get(asked.version, asked.version))


def follows_torchs_cuda(variant: Variant) -> bool:
    """Whether its release is one that only torch, and not conda-forge's pinning, has on Windows."""
    releases = toolkits.torch_cudas_on_windows().values()
    return variant.is_windows and variant.torch is not None and variant.key in releases


def where_it_exists(library: str, variants: Sequence[Variant]) -> Condition:
    return UNIX if library in _LINUX_LIBRARIES and is_among(variants) else conditions.ALWAYS


def with_driver_files(missing: Sequence[Entry], variants: Sequence[Variant]) -> list[Entry]:
    """A package that may lack the driver on Linux may lack it on Windows."""
    twins = [
        Entry(dll, all_of(conditions.WIN, entry.when))
        for entry in missing
        for name, dll in _DRIVER_FILES.items()
        if name in entry.value and is_among(variants)
    ]
    return [*missing, *twins]


def _bash_steps(build: Build, variant: Variant) -> Iterator[str]:
    """A step is cmd's only if its condition rules out every other system."""
    for key in ("before", "install", "after"):
        for step in getattr(build, key):
            elsewhere = conditions.on_system(step.when, is_windows=False)
            if variant.remainder(step.when) != NEVER and elsewhere != NEVER:
                yield (
                    f"`build.{key}` has {step.value[:60]!r}, which is for bash; win-64 runs cmd. "
                    'Write { if = "win", then = FOR_CMD, else = FOR_BASH }.'
                )
    if build.install and all(variant.remainder(step.when) == NEVER for step in build.install):
        yield '`build.install` has no step for win-64. Add one under `if = "win"`.'


def problems(manifest: Manifest, variants: Sequence[Variant]) -> Iterator[str]:
    for variant in (variant for variant in variants if variant.is_windows):
        for output in manifest.every_output():
            if variant.remainder(conditions.any_of(*output.build.skip)) != conditions.ALWAYS:
                yield from _bash_steps(output.build, variant)
        for module in variant.modules:
            if module.file and re.search(r"\.so\b", module.file):
                yield (
                    f"the module {module.name} is the file {module.file}, which win-64 will not "
                    'have. Give it `if = "unix"`, and declare its .dll under `if = "win"`.'
                )
