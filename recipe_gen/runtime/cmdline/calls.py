"""A compiler's call as a list of options: parsed once, changed as values, and written back."""

from __future__ import annotations

import itertools
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

INPUT = "input"
# nvcc's options that take a value, each as short:long where it has both.
_NVCC_VALUES = """
o:output-file odir:output-directory x:x std:std optf:options-file include:pre-include l:library
D:define-macro U:undefine-macro I:include-path isystem:system-include L:library-path O:optimize
ccbin:compiler-bindir arbin:archiver-binary cudart:cudart cudadevrt:cudadevrt m:machine t:threads
arch:gpu-architecture code:gpu-code gencode:generate-code rdc:relocatable-device-code e:entries
Xcompiler:compiler-options Xlinker:linker-options Xarchive:archive-options Xptxas:ptxas-options
Xnvlink:nvlink-options Xfatbin:fatbin-options Xcudafe:cudafe-options Xcicc:cicc-options
MF:dependency-output MT:dependency-target-name ldir:libdevice-directory target-dir:target-directory
opt-info:optimization-info Ofc:Ofast-compile hls:host-linker-script jtd:jump-table-density
keep-dir time run-args Werror diag-error diag-suppress diag-warn maxrregcount ftz prec-div
prec-sqrt fmad default-stream dopt ftemplate-depth ftemplate-backtrace-limit split-compile
split-compile-extended compress-mode static-global-template-stub device-entity-has-hidden-visibility
frandom-seed fdevice-time-trace device-stack-protector sanitize brief-diag:brief-diagnostics
""".split()  # noqa: SIM905
_NVCC_SWITCHES = """
c:compile dc:device-c dw:device-w dlink:device-link E:preprocess M:generate-dependencies
MM:generate-nonsystem-dependencies dlto:dlink-time-opt dlto:lto nodlink:no-device-link
cubin fatbin ptx optix-ir ltoir cuda lib link run shared
""".split()  # noqa: SIM905
_NVCC_NAMES = {
    dashes + spelling: f"-{names[0]}"
    for names in (row.split(":") for row in _NVCC_VALUES + _NVCC_SWITCHES)
    for spelling in names
    for dashes in ("-", "--")
}
_TAKE_VALUES = {
    True: {f"-{row.partition(':')[0]}" for row in _NVCC_VALUES},
    False: {
        *("-o", "-x", "-I", "-D", "-U", "-L", "-l", "-z", "-T", "-u", "-e", "-MF", "-MT", "-MQ"),
        *("-include", "-imacros", "-isystem", "-iquote", "-idirafter", "-isysroot", "--sysroot"),
        *("-B", "--param"),
        *("-Xlinker", "-Xassembler", "-Xpreprocessor", "-Xclang", "-Xcuda-ptxas", "-mllvm"),
    },
}
_JOINED = re.compile(r"(-[DUILlo]|-x(?=[ch])|-isystem)(?!=)(.+)", re.DOTALL)
# A word of a response file. nvcc has no single quotes.
_WORD = {
    True: re.compile(r'(?:\\.|"(?:\\.|[^"\\])*"|\S)+'),
    False: re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\S)+"""),
}
_MAX_DEPTH = 16  # of response files, which may name each other


class Option(NamedTuple):
    name: str  # its short spelling, or INPUT
    value: str
    words: tuple[str, ...]
    in_file: str | None = None  # its text, if a response file has it


def option(name: str, value: str | None = None) -> Option:
    if value is None:
        return Option(name, "", (name,))
    if name == INPUT:
        return Option(name, value, (value,))
    is_apart = name in _TAKE_VALUES[False]
    return Option(name, value, (name, value) if is_apart else (f"{name}={value}",))


def _unquoted(text: str, is_nvcc: bool) -> str:
    def inner(match: re.Match[str]) -> str:
        return re.sub(r"\\(.)", r"\1", match[0][1:-1]) if match[1] is None else match[1]

    if sys.platform == "win32":  # where a backslash is part of a path
        return text.replace('"', "")
    return re.sub(r'\\(.)|"(?:\\.|[^"\\])*"' + "|'[^']*'" * (not is_nvcc), inner, text)


def _options(words: Iterable[tuple[str, str | None]], is_nvcc: bool) -> Iterator[Option]:
    rest = iter(words)
    for word, text in rest:
        name, equals, value = word.partition("=")
        name, own = (_NVCC_NAMES.get(name, name) if is_nvcc else name), [word]
        if not word.startswith("-") or word == "-":
            name, value = INPUT, word
        elif name in _TAKE_VALUES[is_nvcc]:
            for value, more in itertools.islice(rest, not equals):
                own, text = [word, value], text and f"{text} {more}"
        elif word.partition("=")[0] not in _NVCC_NAMES and (joined := _JOINED.match(word)):
            name, value = joined.groups()
        yield Option(name, value, tuple(own), text)


def _opened(options: Iterable[Option], is_nvcc: bool, depth: int) -> Iterator[Option]:
    for given in options:
        if is_nvcc:
            files = given.value.split(",") if given.name == "-optf" else []
        else:
            files = [given.value[1:]] if given.name == INPUT and given.value[:1] == "@" else []
        if not (files and depth and all(map(os.path.isfile, files))):
            yield given
            continue
        for file in files:
            texts = _WORD[is_nvcc].findall(os.fsdecode(Path(file).read_bytes()))
            words = ((_unquoted(text, is_nvcc), text) for text in texts)
            yield from _opened(_options(words, is_nvcc), is_nvcc, depth - 1)


def parse(words: Iterable[str], is_nvcc: bool) -> list[Option]:
    """With each response file's options in its place."""
    return list(_opened(_options(((word, None) for word in words), is_nvcc), is_nvcc, _MAX_DEPTH))


def written(call: Sequence[Option], is_nvcc: bool, scratch: str) -> list[str]:
    """What came in a response file goes into one again: it may not fit on a command line."""
    words = []
    for is_direct, group in itertools.groupby(call, lambda option: option.in_file is None):
        if is_direct:
            words += [word for option in group for word in option.words]
            continue
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
            file.write(os.fsencode(" ".join(str(option.in_file) for option in group)))
        words += ["-optf", file.name] if is_nvcc else [f"@{file.name}"]
    return words


def values(call: Sequence[Option], *names: str) -> list[str]:
    return [option.value for option in call if option.name in names]


def without(call: Sequence[Option], *names: str) -> list[Option]:
    return [option for option in call if option.name not in names]


def sources(call: Sequence[Option]) -> list[str]:
    has_language = bool(set(values(call, "-x")) - {"none"})
    is_source = re.compile(r"\.(cu|c|cc|cpp|cxx|C|ptx)$").search
    is_built = re.compile(r"\.(o|obj|a|so[.\d]*)$").search
    return [f for f in values(call, INPUT) if is_source(f) or (has_language and not is_built(f))]


def compiles_cuda(call: Sequence[Option]) -> bool:
    language, files = values(call, "-x")[-1:], sources(call)
    if language and language != ["none"]:
        return bool(files) and language[0] in ("cu", "cuda")
    return any(file.endswith((".cu", ".ptx")) for file in files)


def links(call: Sequence[Option]) -> bool:
    """nvcc's link is also a device link."""
    stops = ("-c", "-dc", "-dw", "-lib", "-cuda", "-fatbin", "-S", "-fsyntax-only", *ONE_ARCH)
    stops_early = bool(values(call, *stops)) and not values(call, "-dlink")
    return bool(values(call, INPUT)) and not stops_early


# Modes whose output is for one arch.
ONE_ARCH = ("-E", "-M", "-MM", "-ptx", "-cubin", "-optix-ir", "-ltoir", "--cuda-device-only")
