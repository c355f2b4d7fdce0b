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

INPUT = "input"  # the option name of a word that is no flag
# Modes whose output is for one arch.
ONE_ARCH = ("-E", "-M", "-MM", "-ptx", "-cubin", "-optix-ir", "-ltoir", "--cuda-device-only")
_NO_LINK = ("-c", "-dc", "-dw", "-lib", "-cuda", "-fatbin", "-S", "-fsyntax-only", *ONE_ARCH)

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
_NVCC_TAKES_VALUE = {"-" + row.partition(":")[0] for row in _NVCC_VALUES}
_HOST_TAKES_VALUE = {
    *("-o", "-x", "-I", "-D", "-U", "-L", "-l", "-z", "-T", "-u", "-e", "-MF", "-MT", "-MQ"),
    *("-include", "-imacros", "-isystem", "-iquote", "-idirafter", "-isysroot", "--sysroot"),
    *("-B", "--param"),
    *("-Xlinker", "-Xassembler", "-Xpreprocessor", "-Xclang", "-Xcuda-ptxas", "-mllvm"),
}
_JOINED_VALUE = re.compile(r"(-[DUILlo]|-x(?=[ch])|-isystem)(?!=)(.+)", re.DOTALL)  # as in -DNAME

# Quoting in a response file. nvcc has no single quotes.
_NVCC_QUOTING = r'\\.|"(?:\\.|[^"\\])*"'
_HOST_QUOTING = _NVCC_QUOTING + r"|'[^']*'"
_MAX_DEPTH = 16  # of response files, which may name each other

_SOURCE_FILE = re.compile(r"\.(cu|c|cc|cpp|cxx|C|ptx)$")
_BINARY_FILE = re.compile(r"\.(o|obj|a|so[.\d]*)$")


def _nvcc_short_names() -> dict[str, str]:
    """The short name of each spelling. nvcc takes any of them with one dash or two."""
    short_names = {}
    for row in _NVCC_VALUES + _NVCC_SWITCHES:
        spellings = row.split(":")
        for spelling in spellings:
            short_names[f"-{spelling}"] = short_names[f"--{spelling}"] = f"-{spellings[0]}"
    return short_names


_NVCC_SHORT_NAMES = _nvcc_short_names()


class Option(NamedTuple):
    name: str  # its short spelling, or INPUT
    value: str
    words: tuple[str, ...]  # as the call has it
    in_file: str | None = None  # its text, with any quotes, if it came from a response file


class _Word(NamedTuple):
    text: str
    in_file: str | None = None


def option(name: str, value: str | None = None) -> Option:
    """A new option, spelt so that nvcc and the host compilers both take it."""
    if value is None:
        return Option(name, "", (name,))
    if name == INPUT:
        return Option(name, value, (value,))
    if name in _HOST_TAKES_VALUE:
        return Option(name, value, (name, value))
    return Option(name, value, (f"{name}={value}",))


def _remove_quotes(match: re.Match[str]) -> str:
    if match[0].startswith("\\"):
        return match[0][1:]
    return re.sub(r"\\(.)", r"\1", match[0][1:-1])


def _read_response_file(path: str, is_nvcc: bool) -> Iterator[_Word]:
    quoting = _NVCC_QUOTING if is_nvcc else _HOST_QUOTING
    for quoted in re.findall(rf"(?:{quoting}|\S)+", os.fsdecode(Path(path).read_bytes())):
        if sys.platform == "win32":  # where a backslash is part of a path
            yield _Word(quoted.replace('"', ""), quoted)
        else:
            yield _Word(re.sub(quoting, _remove_quotes, quoted), quoted)


def _read_option(word: _Word, later_words: Iterator[_Word], is_nvcc: bool) -> Option:
    """The option that starts with `word`. It may take its value from `later_words`."""
    text, in_file = word
    if not text.startswith("-") or text == "-":
        return Option(INPUT, text, (text,), in_file)
    spelling, equals, value = text.partition("=")
    name = _NVCC_SHORT_NAMES.get(spelling, spelling) if is_nvcc else spelling
    if name in (_NVCC_TAKES_VALUE if is_nvcc else _HOST_TAKES_VALUE):
        if not equals and (next_word := next(later_words, None)):
            if in_file:
                in_file = f"{in_file} {next_word.in_file}"
            return Option(name, next_word.text, (text, next_word.text), in_file)
    elif spelling not in _NVCC_SHORT_NAMES and (joined := _JOINED_VALUE.match(text)):
        name, value = joined.groups()
    return Option(name, value, (text,), in_file)


def _response_files(flag: Option, is_nvcc: bool) -> list[str]:
    if is_nvcc and flag.name == "-optf":
        return flag.value.split(",")
    if not is_nvcc and flag.name == INPUT and flag.value.startswith("@"):
        return [flag.value[1:]]
    return []


def _read_options(words: Iterator[_Word], is_nvcc: bool, depth: int) -> Iterator[Option]:
    for word in words:
        flag = _read_option(word, words, is_nvcc)
        files = _response_files(flag, is_nvcc)
        if files and depth < _MAX_DEPTH and all(map(os.path.isfile, files)):
            for file in files:
                yield from _read_options(_read_response_file(file, is_nvcc), is_nvcc, depth + 1)
        else:
            yield flag


def parse(words: Iterable[str], is_nvcc: bool) -> list[Option]:
    """Reads a compiler's arguments, with each response file's options in its place."""
    return list(_read_options(map(_Word, words), is_nvcc, depth=0))


def to_words(call: Sequence[Option], is_nvcc: bool, scratch: str) -> list[str]:
    """The arguments for a call.

    What came in a response file goes into a new one in `scratch`: it may not fit a command line.
    """
    words = []
    for is_direct, flags in itertools.groupby(call, lambda flag: flag.in_file is None):
        if is_direct:
            words += flat_words(flags)
            continue
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
            file.write(os.fsencode(" ".join(str(flag.in_file) for flag in flags)))
        words += ["-optf", file.name] if is_nvcc else [f"@{file.name}"]
    return words


def flat_words(call: Iterable[Option]) -> list[str]:
    """The arguments for a call, with no response file."""
    return [word for flag in call for word in flag.words]


def only(call: Sequence[Option], *names: str) -> list[Option]:
    return [flag for flag in call if flag.name in names]


def without(call: Sequence[Option], *names: str) -> list[Option]:
    return [flag for flag in call if flag.name not in names]


def values(call: Sequence[Option], *names: str) -> list[str]:
    return [flag.value for flag in only(call, *names)]


def has(call: Sequence[Option], *names: str) -> bool:
    return any(flag.name in names for flag in call)


def sources(call: Sequence[Option]) -> list[str]:
    """The input files that the call compiles."""
    inputs = values(call, INPUT)
    if any(language != "none" for language in values(call, "-x")):
        return [file for file in inputs if not _BINARY_FILE.search(file)]
    return [file for file in inputs if _SOURCE_FILE.search(file)]


def reads_stdin(call: Sequence[Option]) -> bool:
    return "-" in values(call, INPUT)


def compiles_cuda(call: Sequence[Option]) -> bool:
    languages, files = values(call, "-x"), sources(call)
    if languages and languages[-1] != "none":
        return bool(files) and languages[-1] in ("cu", "cuda")
    return any(file.endswith((".cu", ".ptx")) for file in files)


def links(call: Sequence[Option]) -> bool:
    """Whether the call links, on the host or on the device."""
    return has(call, INPUT) and (has(call, "-dlink") or not has(call, *_NO_LINK))
