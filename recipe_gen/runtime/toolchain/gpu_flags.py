"""Reads the arch flags of nvcc and of clang, and writes the chosen ones in their place."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..archs import Arch, ArchList, serving
from ..cmdline import calls, choice
from ..cmdline.calls import Option, option, values, without
from ..cmdline.choice import Code
from .context import ON_WINDOWS, OWN_ARCHS, asked_archs, kept_file

NVCC_FLAGS = ("-gencode", "-arch", "-code")
_CLANG_FLAGS = ("--cuda-gpu-arch", "--offload-arch")
_CLANG_REMOVALS = ("--no-cuda-gpu-arch", "--no-offload-arch", "--no-cuda-include-ptx")
_TARGET = re.compile(r"\b(sm|compute|lto)_(\d{2,3}[af]?)(?![\w.])")


def _pairs(call: Sequence[Option]) -> Iterator[tuple[str, str]]:
    """Each virtual arch with the codes that are made from it."""
    for value in values(call, "-gencode"):
        if source := re.search(r"arch=([\w.]+)", value):
            yield source[1], value.replace(source[0], "")
    for arch in values(call, "-arch")[-1:]:
        implied = f"{arch} {arch.replace('sm_', 'compute_')}"
        yield arch, " ".join(values(call, "-code")) or implied
    for value in values(call, *_CLANG_FLAGS):
        yield from ((arch, arch) for arch in value.split(","))


def _theirs(call: Sequence[Option]) -> tuple[set[Code], set[str]]:
    """The project's codes, and their kinds. `native`, `all` and mangled ones say nothing."""
    codes, kinds = set(), set()
    for source_text, code_text in _pairs(call):
        for _, source_name in _TARGET.findall(source_text):
            for kind, name in _TARGET.findall(code_text):
                source, arch = Arch.named(source_name), Arch.named(name)
                arch = Arch(arch.major, arch.minor, arch.suffix or source.suffix)
                codes.add(Code(arch, kind == "compute", source))
                kinds.add(kind)
    return codes, kinds


def _for_nvcc(call: Sequence[Option], codes: Collection[Code], kinds: set[str]) -> list[Option]:
    kept, machine = without(call, *NVCC_FLAGS), ["sm"]
    if calls.compiles_cuda(call) and values(call, "-dlto"):
        # nvcc takes -dlto only with a single arch. This is what it stands for.
        kept, machine = without(kept, "-dlto", "-rdc", "-dc", "-c"), ["lto", "compute"]
        kept.append(option("-dc"))
    elif calls.compiles_cuda(call) and "lto" in kinds:
        machine = ["lto", *sorted(kinds - {"lto"})]
    for code in sorted(codes):
        for kind in ["compute"] if code.is_ptx else machine:
            arch = code.source if kind == "compute" else code.arch
            flag = option("-gencode", f"arch=compute_{code.source.code},code={kind}_{arch.code}")
            kept += [flag] * (flag not in kept)
    return kept


def _for_clang(call: Sequence[Option], codes: Collection[Code]) -> list[Option]:
    flags = [
        option("--cuda-gpu-arch", f"sm_{arch.code}") for arch in sorted({c.arch for c in codes})
    ]
    flags += [option("--cuda-include-ptx", f"sm_{c.arch.code}") for c in sorted(codes) if c.is_ptx]
    return without(call, *_CLANG_FLAGS, *_CLANG_REMOVALS) + flags


def _text(codes: Collection[Code]) -> str:
    return " ".join(sorted(set(map(str, codes))))


def _one_arch(call: list[Option], asked: ArchList, is_nvcc: bool) -> tuple[list[Option], list[str]]:
    """Such a call is the project's to choose, unless it leaves the choice to the machine."""
    given = values(call, *NVCC_FLAGS, *_CLANG_FLAGS)
    if given == ["native"] or (not given and values(call, "-cubin")):
        arch = f"sm_{asked.native[-1].code}"
        flag = option("-arch" if is_nvcc else "--cuda-gpu-arch", arch)
        return [*without(call, "-arch", *_CLANG_FLAGS), flag], [f"archs: one at a time -> {arch}"]
    modes = [mode for mode in ("-cubin", "-ptx") if values(call, mode)]
    return call, [f"LEFT AS IT IS: {m} takes one arch ({' '.join(given) or 'any'})" for m in modes]


def _changes(theirs: set[Code], codes: set[Code], asked: ArchList, given: str) -> Iterator[str]:
    if _text(theirs) != _text(codes):
        yield f"archs: {_text(theirs) or given or 'none'} -> {_text(codes)}"
    for arch in sorted(
        {code.arch for code in codes & theirs if code.arch.suffix} - {*asked.native}
    ):
        yield f"kept the project's sm_{arch.code}"
    lowest, machine_code = choice.floor(theirs), [str(code) for code in codes if not code.is_ptx]
    reason = f"start at sm_{lowest.code}" if lowest else f"have only {_text(theirs)}"
    for arch in asked.native:
        if not serving(machine_code, arch.plain):
            yield f"LEFT OUT sm_{arch.code}: the project's own flags {reason}"


def attempts(
    call: list[Option], target: Mapping[str, Any], is_nvcc: bool
) -> Iterator[tuple[list[Option], list[str]]]:
    """The calls to try in turn, each with what it changes. Each is closer to the project's own."""
    asked = asked_archs(target)
    if values(call, *calls.ONE_ARCH):
        yield _one_arch(call, asked, is_nvcc)
        return
    (theirs, kinds), compiles = _theirs(call), calls.compiles_cuda(call)
    everything = choice.widest(theirs, asked, None)
    is_bound = bool(theirs) and (target["keep_floor"] or not choice.floor(theirs))
    own = choice.own(theirs, asked) if is_bound else everything
    # A link has no floor but its objects'. And the newest arch alone may be our answer to a probe.
    is_doubtful = not compiles or {code.arch for code in theirs} == {asked.native[-1].plain}
    plans = [everything] * is_doubtful + [own]
    if compiles and is_nvcc and not values(call, *NVCC_FLAGS):
        plans.insert(0, choice.portable(own))  # as nvcc's default is
    fallback = choice.cautious(own, theirs)
    plans += [fallback] * (compiles and is_nvcc)

    marks = []
    if compiles and own != everything and not ON_WINDOWS:
        # So that no cache or later command loses the reason.
        header = kept_file(f'#ident "{OWN_ARCHS} {_text(own)}"\n', ".h")
        marks = [option("-include", header)]
    given = " ".join(v.rpartition("code=")[2] for v in values(call, *NVCC_FLAGS, *_CLANG_FLAGS))
    for index, codes in enumerate(plans):
        if codes in plans[:index]:
            continue
        changed = _for_nvcc(call, codes, kinds) if is_nvcc else _for_clang(call, codes)
        if is_nvcc and codes == theirs:
            changed = call  # as written: -arch=sm_90a also gives portable PTX
        changes = list(_changes(theirs, codes, asked, given))
        if codes == fallback and codes not in (everything, own):
            files = " ".join(calls.sources(call))
            changes.append(f"FELL BACK to the project's own virtual archs: {files} failed on ours")
        yield changed + marks, changes
