"""What a kernel's mangled name says."""

from __future__ import annotations

import functools
import re

from ..archs import Arch

_START = re.compile(r"(?:__nv_static_\w+?_)?_Z(N?)")
_LENGTH = re.compile(r"L?(\d+)")
_GENERATIONS = {"Volta": "70", "Turing": "75", "Ampere": "80", "Hopper": "90", "Blackwell": "100"}
_ARCH = re.compile(rf"(?<![a-z])(?:sm|Sm|SM)_?(\d{{2,3}})(?!\d)|(?i:{'|'.join(_GENERATIONS)})")
# The types that C++ lacks, each with the first arch that has arithmetic for it.
DTYPES = {
    "fp16": (re.compile(r"6__half|7__half2|3c104Half|NS\w{0,3}_4HalfE|6half_t"), Arch(7, 0)),
    "bf16": (re.compile(r"__nv_bfloat16|8BFloat16|10bfloat16_t"), Arch(8, 0)),
    "fp8": (re.compile(r"__nv_fp8|Float8_e|12float_e[45]m[23]_t"), Arch(8, 9)),
}


@functools.lru_cache(maxsize=None)  # noqa: UP033 (Python 3.8)
def family(kernel: str) -> str:
    """As in the source, such as ops::softmax, which its overloads and instances share."""
    if not (start := _START.match(kernel)):
        return kernel
    words: list[str] = []
    at = start.end()
    while (length := _LENGTH.match(kernel, at)) and (start[1] or not words):
        at = length.end() + int(length[1])
        words.append(kernel[length.end() : at])
    # Anonymous namespaces, and those that CUB names after the archs, differ between builds.
    lasting = [word for word in words if not re.match(r"_GLOBAL__N|_V_\d|(CUB|THRUST)_\d", word)]
    return "::".join(lasting) or kernel


def dtypes(kernel: str) -> list[str]:
    return [dtype for dtype, (spelling, _) in DTYPES.items() if spelling.search(kernel)]


def arch(kernel: str) -> Arch | None:
    """The first arch that it names, as cutlass's kernels do."""
    named = _ARCH.search(kernel)
    return Arch.named(named[1] or _GENERATIONS[named[0].title()]) if named else None


def shown(kernels: frozenset[str] | set[str]) -> list[str]:
    """Each family once, with the types that all of these of it have."""
    found: dict[str, set[str]] = {}
    for kernel in kernels:
        own = set(dtypes(kernel))
        found.setdefault(family(kernel), own).intersection_update(own)
    return [f"{name}<{', '.join(sorted(t))}>" if t else name for name, t in sorted(found.items())]
