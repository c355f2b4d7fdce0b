"""What a kernel's mangled name tells: its name in the source, its dtypes and its arch."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from ..archs import Arch

_MANGLED_START = re.compile(r"(?:__nv_static_\w+?_)?_Z(?P<nested>N?)")
_WORD_LENGTH = re.compile(r"L?(\d+)")
# Anonymous namespaces, and those that CUB names after the archs, differ between builds.
_UNSTABLE_NAMESPACE = re.compile(r"_GLOBAL__N|_V_\d|(CUB|THRUST)_\d")
_GENERATIONS = {"Volta": "70", "Turing": "75", "Ampere": "80", "Hopper": "90", "Blackwell": "100"}
_ARCH = re.compile(rf"(?<![a-z])(?:sm|Sm|SM)_?(\d{{2,3}})(?!\d)|(?i:{'|'.join(_GENERATIONS)})")
# The types that C++ lacks.
_DTYPE_SPELLINGS = {
    "fp16": re.compile(r"6__half|7__half2|3c104Half|NS\w{0,3}_4HalfE|6half_t"),
    "bf16": re.compile(r"__nv_bfloat16|8BFloat16|10bfloat16_t"),
    "fp8": re.compile(r"__nv_fp8|Float8_e|12float_e[45]m[23]_t"),
}
_FIRST_ARCH_WITH = {"fp16": Arch(7, 0), "bf16": Arch(8, 0), "fp8": Arch(8, 9)}


@functools.lru_cache(maxsize=None)  # noqa: UP033 (Python 3.8)
def family(kernel: str) -> str:
    """The name in the source, such as ops::softmax, which overloads and instances share."""
    start = _MANGLED_START.match(kernel)
    if not start:
        return kernel
    words = []
    position = start.end()
    while length := _WORD_LENGTH.match(kernel, position):
        position = length.end() + int(length[1])
        words.append(kernel[length.end() : position])
        if not start["nested"]:
            break
    stable_words = [word for word in words if not _UNSTABLE_NAMESPACE.match(word)]
    return "::".join(stable_words) or kernel


def dtypes(kernel: str) -> list[str]:
    return [dtype for dtype, spelling in _DTYPE_SPELLINGS.items() if spelling.search(kernel)]


def dtypes_too_new(kernel: str, gpu: Arch) -> list[str]:
    """Those for which the GPU has no arithmetic."""
    return [dtype for dtype in dtypes(kernel) if gpu < _FIRST_ARCH_WITH[dtype]]


def arch(kernel: str) -> Arch | None:
    """The first arch that the name mentions, as the names of cutlass's kernels do."""
    match = _ARCH.search(kernel)
    if not match:
        return None
    return Arch.named(match[1] or _GENERATIONS[match[0].title()])


def for_display(kernels: Iterable[str]) -> list[str]:
    """Each family once, with the dtypes that all of its kernels here share: "cast<bf16>"."""
    shared_dtypes: dict[str, set[str]] = {}
    for kernel in kernels:
        kernel_dtypes = set(dtypes(kernel))
        shared_dtypes.setdefault(family(kernel), kernel_dtypes).intersection_update(kernel_dtypes)
    return [
        f"{name}<{', '.join(sorted(shared))}>" if shared else name
        for name, shared in sorted(shared_dtypes.items())
    ]
