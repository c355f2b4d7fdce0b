"""Which variables are worth trying as switches, and whether trying one changed the build."""

import re
from collections.abc import Sequence
from pathlib import Path

from recipe_gen.discovery.results import BuildResult, Env, Extension
from recipe_gen.discovery.static import scan

# Variables that say where or how to build, not what.
_NOT_A_SWITCH = re.compile(
    r"PATH|HOME|DIR|ROOT|PREFIX|ARCH|FLAGS|JOBS|THREADS|VERSION|STRING|ROCM|HIP|DEBUG|^C(C|XX)$"
    r"|ARGS|^setup-args$"
)
_MENTIONS_CUDA = re.compile(r"(?i)CUDA|GPU|CUBLAS|NVCC")
# Names that mention CUDA, but choose something within it, or turn it off.
_NOT_THE_CUDA_SWITCH = re.compile(
    r"(?i)TEST|BENCH|EXAMPLE|DEBUG|VERBOSE|DISABLE|(^|_)NO_|OPTIONAL|HIP|ROCM|SYCL|FOUND"
    r"|PATH|DIR|ROOT"
)
_FALSE_VALUES = ("0", "false", "off", "no")


def may_turn_on_cuda(name: str) -> bool:
    return bool(_MENTIONS_CUDA.search(name)) and not _NOT_THE_CUDA_SWITCH.search(name)


def switches(root: Path, result: BuildResult, fallback_values: Sequence[str]) -> list[Env]:
    """Each variable that the build read, with each value that setup.py compares it to.

    The likeliest come first. A try that takes a configure is slow, so such a build gets only the
    ones that could turn CUDA on.
    """
    compared = scan.compared_values(root / "setup.py")
    names = [name for name in result.variables if not _NOT_A_SWITCH.search(name)]
    names.sort(key=lambda name: ("FORCE" not in name, len(name), name))
    candidates = []
    for name in names:
        for value in compared.get(name) or fallback_values:
            if value == result.variables[name]:  # its default
                continue
            if result.calls and (value.lower() in _FALSE_VALUES or not may_turn_on_cuda(name)):
                continue
            candidates.append({name: value})
    return candidates


def variable_name(switch: Env) -> str:
    (name,) = switch
    return name


def same_sources(first: BuildResult, second: BuildResult) -> bool:
    """Whether two runs end alike, and build the same extensions from the same files."""

    def sources(result: BuildResult) -> dict[str, list[str]]:
        return {extension.name: extension.sources for extension in result.extensions}

    return first.error == second.error and sources(first) == sources(second)


def _flags_without_archs(extension: Extension) -> list[str]:
    return [flag for flag in extension.flags if "arch" not in flag and "code" not in flag]


def same_build(first: BuildResult, second: BuildResult) -> bool:
    """Whether they also use the same flags, apart from the archs."""

    def flags(result: BuildResult) -> dict[str, list[str]]:
        return {extension.name: _flags_without_archs(extension) for extension in result.extensions}

    return same_sources(first, second) and flags(first) == flags(second)
