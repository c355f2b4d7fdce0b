"""Rewrites a call's options, but for the archs. Most functions also say what they changed."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .calls import Option, option, values

_NATIVE = re.compile(r"-m(?:arch|cpu|tune)=native|-xHost")
# Macros that a build defines by hand after reading the processor's flags.
_SIMD_MACRO = re.compile(r"-D_*(AVX\w*|FMA_*|F16C_*|SS+E[34]\w*|SVE\w*)(=1)?")
_YEARS = {"98": 0, "03": 3, "0x": 11, "11": 11, "1y": 14, "14": 14, "1z": 17, "17": 17}


def is_native_flag(word: str) -> bool:
    """Whether a flag, such as -march=native, makes the code depend on this machine's processor."""
    return bool(_NATIVE.fullmatch(word.strip("\"'")))


def find_native_flags(text: str) -> list[str]:
    """Those flags anywhere in a text, such as a script or a line of a log."""
    return _NATIVE.findall(text)


def _host_flags(given: Option) -> list[str]:
    return re.split(r"[, ]", given.value) if given.name == "-Xcompiler" else ["".join(given.words)]


def host_isa(call: Sequence[Option]) -> tuple[list[Option], list[str]]:
    """Drops -march=native, with the SIMD macros that come with it."""
    if not any(_NATIVE.search(flag) for given in call for flag in _host_flags(given)):
        return list(call), []
    kept, changes = [], []
    for given in call:
        flags = _host_flags(given)
        dropped = [f for f in flags if is_native_flag(f) or _SIMD_MACRO.fullmatch(f)]
        changes += [f"dropped {flag}" for flag in dropped]
        if not dropped:
            kept.append(given)
        elif rest := [flag for flag in flags if flag not in dropped]:
            kept.append(option("-Xcompiler", ",".join(rest)))
    return kept, changes


def _torch_standard(call: Sequence[Option], standards: Sequence[Sequence[int]]) -> int:
    """The C++ standard that the torch on the include path needs; 0 if there is none."""
    for folder in values(call, "-I", "-isystem"):
        match = re.fullmatch(r"(.*/torch)/include(/.*)?", Path(folder).as_posix())
        if match and Path(match[1], "version.py").is_file():
            text = Path(match[1], "version.py").read_text(encoding="utf-8")
            version = tuple(map(int, re.findall(r"__version__\D+(\d+)\.(\d+)", text)[0]))
            return max((std for *since, std in standards if tuple(since) <= version), default=0)
    return 0


def standard(call: Sequence[Option], target: Mapping[str, Any]) -> tuple[list[Option], list[str]]:
    """Raises a C++ standard that is too old for torch's headers."""
    needed, kept, changes = _torch_standard(call, target["torch_standards"]), [], []
    for given in call:
        dialect, _, year = given.value.partition("++")
        if given.name in ("-std", "--std") and _YEARS.get(year, needed) < needed:
            kept.append(option("-std", f"{dialect}++{needed}"))
            changes.append(f"-std={given.value} -> -std={kept[-1].value}")
        else:
            kept.append(given)
    return kept, changes


def linker_flags(call: Sequence[Option]) -> list[Option]:
    """nvcc refuses -Wl, which meson gives it from LDFLAGS."""
    return [
        option("-Xlinker", given.words[0][4:]) if given.words[0].startswith("-Wl,") else given
        for given in call
    ]


def without_half_guards(call: Sequence[Option]) -> list[Option]:
    """Drops the defines with which torch hides CUDA's own fp16 and bf16 arithmetic."""
    is_guard = re.compile(r"__CUDA_NO_(HALF|BFLOAT16)").match
    return [given for given in call if not (given.name == "-D" and is_guard(given.value))]


def real_paths(call: Sequence[Option], originals: Mapping[str, str]) -> list[Option]:
    """Names the real toolkit wherever the call names ours, which must reach no binary."""

    def real(text: str) -> str:
        for ours, original in originals.items():
            text = text.replace(ours, original)
        return text

    # CMake pads an RPATH that it will replace at installation, and must then find it as it was.
    is_padded = re.compile(r"-rpath.*:$").search
    return [
        given
        if is_padded(given.words[-1])
        else Option(
            given.name,
            real(given.value),
            tuple(map(real, given.words)),
            given.in_file and real(given.in_file),
        )
        for given in call
    ]
