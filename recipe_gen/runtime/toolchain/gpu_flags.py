"""Reads the arch flags of nvcc and of clang, and writes the chosen ones in their place."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..archs import Arch, ArchList, find_targets, serving
from ..cmdline import arch_selection, calls
from ..cmdline.arch_selection import Code
from ..cmdline.calls import Option, has, option, values, without
from ..cmdline.flags import Rewrite
from .environment import ON_WINDOWS, toolchain_folder
from .files import digest, write
from .settings import Settings

# In the .comment of a file whose own flags rule out requested archs, before the targets they allow.
OWN_ARCHS = "recipe-gen: own archs:"

NVCC_FLAGS = ("-gencode", "-arch", "-code")
_CLANG_FLAGS = ("--cuda-gpu-arch", "--offload-arch")
_CLANG_REMOVALS = ("--no-cuda-gpu-arch", "--no-offload-arch", "--no-cuda-include-ptx")


class _ProjectFlags(NamedTuple):
    """What a call's own arch flags ask for. `native`, `all` and mangled ones ask for nothing."""

    codes: set[Code]
    kinds: set[str]  # of "sm", "compute" and "lto"
    text: str  # their values, for the summary


def _arch_and_code_texts(call: Sequence[Option]) -> Iterator[tuple[str, str]]:
    """For each flag, the text that names its virtual arch and the text that names its code."""
    for value in values(call, "-gencode"):
        if arch := re.search(r"arch=([\w.]+)", value):
            yield arch[1], value.replace(arch[0], "")
    if archs := values(call, "-arch"):
        implied_code = f"{archs[-1]} {archs[-1].replace('sm_', 'compute_')}"
        yield archs[-1], " ".join(values(call, "-code")) or implied_code
    for value in values(call, *_CLANG_FLAGS):
        for name in value.split(","):
            yield name, name


def _read_project_flags(call: Sequence[Option]) -> _ProjectFlags:
    codes, kinds = set(), set()
    for arch_text, code_text in _arch_and_code_texts(call):
        for _, virtual_arch in find_targets(arch_text):
            for kind, named in find_targets(code_text):
                arch = Arch(named.major, named.minor, named.suffix or virtual_arch.suffix)
                codes.add(Code(arch, kind == "compute", virtual_arch))
                kinds.add(kind)
    texts = [value.rpartition("code=")[2] for value in values(call, *NVCC_FLAGS, *_CLANG_FLAGS)]
    return _ProjectFlags(codes, kinds, " ".join(texts))


def _nvcc_call(call: Sequence[Option], codes: Collection[Code], kinds: set[str]) -> list[Option]:
    """The call with a -gencode for each code. `kinds` are those of the project's flags."""
    rewritten = without(call, *NVCC_FLAGS)
    machine_code_kinds = ["sm"]
    if calls.compiles_cuda(call) and has(call, "-dlto"):
        # nvcc takes -dlto only with a single arch. This is what it stands for.
        rewritten = [*without(rewritten, "-dlto", "-rdc", "-dc", "-c"), option("-dc")]
        machine_code_kinds = ["lto", "compute"]
    elif calls.compiles_cuda(call) and "lto" in kinds:
        machine_code_kinds = ["lto", *sorted(kinds - {"lto"})]
    for code in sorted(codes):
        code_kinds = ["compute"] if code.is_ptx else machine_code_kinds
        for kind in code_kinds:
            arch = code.virtual_arch if kind == "compute" else code.arch
            value = f"arch=compute_{code.virtual_arch.code},code={kind}_{arch.code}"
            if (flag := option("-gencode", value)) not in rewritten:
                rewritten.append(flag)
    return rewritten


def _clang_call(call: Sequence[Option], codes: Collection[Code]) -> list[Option]:
    rewritten = without(call, *_CLANG_FLAGS, *_CLANG_REMOVALS)
    for arch in sorted({code.arch for code in codes}):
        rewritten.append(option("--cuda-gpu-arch", f"sm_{arch.code}"))
    for code in sorted(codes):
        if code.is_ptx:
            rewritten.append(option("--cuda-include-ptx", f"sm_{code.arch.code}"))
    return rewritten


def _names(codes: Collection[Code]) -> str:
    return " ".join(sorted(set(map(str, codes))))


def _single_arch_call(call: list[Option], requested: ArchList, is_nvcc: bool) -> Rewrite:
    """The arch of such a call is the project's to choose, unless it leaves that to the machine."""
    archs = values(call, *NVCC_FLAGS, *_CLANG_FLAGS)
    if archs == ["native"] or (not archs and has(call, "-cubin")):
        newest = f"sm_{requested.native[-1].code}"
        flag = option("-arch" if is_nvcc else "--cuda-gpu-arch", newest)
        rewritten = [*without(call, "-arch", *_CLANG_FLAGS), flag]
        return Rewrite(rewritten, [f"archs: one at a time -> {newest}"])
    shown = " ".join(archs) or "any"
    modes = [mode for mode in ("-cubin", "-ptx") if has(call, mode)]
    return Rewrite(call, [f"LEFT AS IT IS: {mode} takes one arch ({shown})" for mode in modes])


def _describe(project: _ProjectFlags, codes: set[Code], requested: ArchList) -> list[str]:
    """The summary's lines for a call that gets `codes`."""
    changes = []
    before, after = _names(project.codes), _names(codes)
    if before != after:
        changes.append(f"archs: {before or project.text or 'none'} -> {after}")
    kept_specific = {code.arch for code in codes & project.codes if code.arch.suffix}
    for arch in sorted(kept_specific.difference(requested.native)):
        changes.append(f"kept the project's sm_{arch.code}")
    floor = arch_selection.floor(project.codes)
    reason = f"start at sm_{floor.code}" if floor else f"have only {before}"
    machine_code = [str(code) for code in codes if not code.is_ptx]
    for arch in requested.native:
        if not serving(machine_code, arch.plain):
            changes.append(f"LEFT OUT sm_{arch.code}: the project's own flags {reason}")
    return changes


def _own_archs_mark(allowed: set[Code]) -> Option:
    """A flag that records in the object why archs are missing, where no cache can lose it."""
    text = f'#ident "{OWN_ARCHS} {_names(allowed)}"\n'
    header = toolchain_folder() / "files" / f"{digest(text)}.h"
    write(header, text)
    return option("-include", str(header))


class _Selections(NamedTuple):
    everything: set[Code]  # every requested arch
    allowed: set[Code]  # those that the project's flags do not rule out
    fallback: set[Code]  # the same GPUs, from the project's virtual archs


def _select(project: set[Code], settings: Settings) -> _Selections:
    everything = allowed = arch_selection.for_requested_archs(project, settings.archs)
    if project and (settings.keep_floor or not arch_selection.floor(project)):
        allowed = arch_selection.within_project_limits(project, settings.archs)
    fallback = arch_selection.from_project_virtual_archs(allowed, project)
    return _Selections(everything, allowed, fallback)


def _in_order(
    selections: _Selections,
    call: Sequence[Option],
    project: set[Code],
    requested: ArchList,
    is_nvcc: bool,
) -> list[set[Code]]:
    """The selections to try for this call, each once."""
    compiles = calls.compiles_cuda(call)
    order = []
    if compiles and is_nvcc and not has(call, *NVCC_FLAGS):
        order.append(arch_selection.with_portable_ptx(selections.allowed))  # as nvcc's default is
    # A link has no floor but its objects'. And the newest arch alone may be our answer to a probe.
    if not compiles or {code.arch for code in project} == {requested.native[-1].plain}:
        order.append(selections.everything)
    order.append(selections.allowed)
    if compiles and is_nvcc:
        order.append(selections.fallback)
    return [codes for index, codes in enumerate(order) if codes not in order[:index]]


def candidates(call: list[Option], settings: Settings, is_nvcc: bool) -> list[Rewrite]:
    """The calls to try in turn. Each is closer to the project's own than the one before."""
    if has(call, *calls.ONE_ARCH):
        return [_single_arch_call(call, settings.archs, is_nvcc)]
    project = _read_project_flags(call)
    selections = _select(project.codes, settings)
    marks = []
    if calls.compiles_cuda(call) and selections.allowed != selections.everything and not ON_WINDOWS:
        marks.append(_own_archs_mark(selections.allowed))

    rewrites = []
    for codes in _in_order(selections, call, project.codes, settings.archs, is_nvcc):
        if not is_nvcc:
            rewritten = _clang_call(call, codes)
        elif codes == project.codes:
            rewritten = call  # as written: -arch=sm_90a also gives portable PTX
        else:
            rewritten = _nvcc_call(call, codes, project.kinds)
        changes = _describe(project, codes, settings.archs)
        is_preferred = codes in (selections.everything, selections.allowed)
        if codes == selections.fallback and not is_preferred:
            files = " ".join(calls.sources(call))
            changes.append(f"FELL BACK to the project's own virtual archs: {files} failed on ours")
        rewrites.append(Rewrite(rewritten + marks, changes))
    return rewrites
