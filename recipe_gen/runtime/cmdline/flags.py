"""Rewrites a call's flags. Those for GPU archs are in toolchain/gpu_flags.py."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .calls import Option, option, values

_NATIVE = re.compile(r"-m(?:arch|cpu|tune)=native|-xHost")
# Macros that a build defines by hand after reading the processor's flags.
_SIMD_MACRO = re.compile(r"-D_*(AVX\w*|FMA_*|F16C_*|SS+E[34]\w*|SVE\w*)(=1)?")
_HALF_GUARD = re.compile(r"__CUDA_NO_(HALF|BFLOAT16)")
_PADDED_RPATH = re.compile(r"-rpath.*:$")
# The C++ standards that may be too old for torch, by their spelling in -std.
_OLD_STANDARDS = {"98": 0, "03": 3, "0x": 11, "11": 11, "1y": 14, "14": 14, "1z": 17, "17": 17}


class Rewrite(NamedTuple):
    call: list[Option]
    changes: list[str]  # lines for the summary


class TorchStandard(NamedTuple):
    """From this release on, torch's headers need this C++ standard."""

    major: int
    minor: int
    standard: int


def is_native_flag(word: str) -> bool:
    """Whether a flag, such as -march=native, makes the code depend on this machine's processor."""
    return bool(_NATIVE.fullmatch(word.strip("\"'")))


def find_native_flags(text: str) -> list[str]:
    """Those flags anywhere in a text, such as a script or a line of a log."""
    return _NATIVE.findall(text)


def _host_words(flag: Option) -> list[str]:
    """What the host compiler gets from a flag."""
    if flag.name == "-Xcompiler":
        return re.split(r"[, ]", flag.value)
    return ["".join(flag.words)]


def drop_native_flags(call: Sequence[Option]) -> Rewrite:
    """Drops -march=native and its kin, with the SIMD macros that come with them."""
    if not any(find_native_flags(word) for flag in call for word in _host_words(flag)):
        return Rewrite(list(call), [])
    kept, changes = [], []
    for flag in call:
        words = _host_words(flag)
        dropped = [word for word in words if is_native_flag(word) or _SIMD_MACRO.fullmatch(word)]
        changes += [f"dropped {word}" for word in dropped]
        if not dropped:
            kept.append(flag)
        elif rest := [word for word in words if word not in dropped]:
            kept.append(option("-Xcompiler", ",".join(rest)))
    return Rewrite(kept, changes)


def _torch_release(call: Sequence[Option]) -> tuple[int, int] | None:
    """Of the torch whose headers are on the include path."""
    for folder in values(call, "-I", "-isystem"):
        match = re.fullmatch(r"(.*/torch)/include(/.*)?", Path(folder).as_posix())
        if match and Path(match[1], "version.py").is_file():
            text = Path(match[1], "version.py").read_text(encoding="utf-8")
            major, minor = re.findall(r"__version__\D+(\d+)\.(\d+)", text)[0]
            return int(major), int(minor)
    return None


def raise_cxx_standard(call: Sequence[Option], standards: Sequence[TorchStandard]) -> Rewrite:
    """Raises a C++ standard that is too old for torch's headers."""
    release = _torch_release(call)
    if release is None:
        return Rewrite(list(call), [])
    needed = max(
        (row.standard for row in standards if (row.major, row.minor) <= release), default=0
    )
    kept, changes = [], []
    for flag in call:
        dialect, _, year = flag.value.partition("++")
        if flag.name in ("-std", "--std") and _OLD_STANDARDS.get(year, needed) < needed:
            kept.append(option("-std", f"{dialect}++{needed}"))
            changes.append(f"-std={flag.value} -> -std={dialect}++{needed}")
        else:
            kept.append(flag)
    return Rewrite(kept, changes)


def respell_linker_flags(call: Sequence[Option]) -> Rewrite:
    """nvcc refuses -Wl, which meson gives it from LDFLAGS."""
    respelt = []
    for flag in call:
        if flag.words[0].startswith("-Wl,"):
            respelt.append(option("-Xlinker", flag.words[0][len("-Wl,") :]))
        else:
            respelt.append(flag)
    return Rewrite(respelt, ["-Wl -> -Xlinker"] if respelt != list(call) else [])


def without_half_guards(call: Sequence[Option]) -> list[Option]:
    """Drops the defines with which torch hides CUDA's own fp16 and bf16 arithmetic."""
    return [flag for flag in call if not (flag.name == "-D" and _HALF_GUARD.match(flag.value))]


def replace_paths(text: str, real_paths: Mapping[str, str]) -> str:
    for path, real_path in real_paths.items():
        text = text.replace(path, real_path)
    return text


def with_real_paths(call: Sequence[Option], real_paths: Mapping[str, str]) -> list[Option]:
    """Names the real toolkit wherever the call names our copy, which must reach no binary."""
    rewritten = []
    for flag in call:
        # CMake pads an RPATH that it will replace at installation, and must find it as it was.
        if _PADDED_RPATH.search(flag.words[-1]):
            rewritten.append(flag)
            continue
        value = replace_paths(flag.value, real_paths)
        words = tuple(replace_paths(word, real_paths) for word in flag.words)
        in_file = replace_paths(flag.in_file, real_paths) if flag.in_file else flag.in_file
        rewritten.append(Option(flag.name, value, words, in_file))
    return rewritten
