"""Stand-ins for nvcc, the host compilers, ld and ar."""

import itertools
import re
from pathlib import Path

from . import products, state
from .protocol import Product

NAME = re.compile(r"(.*-)?(nvcc|mpicc|mpicxx|gcc|g\+\+|cc|c\+\+|clang(\+\+)?|ld|ar)(-\d+)?")
_SOURCE_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx")
_GCC_VERSION = "13.3.0"


def _flag_values(arguments: list[str], flag: str) -> list[str]:
    """Reads both -Ifolder and -I folder."""
    values = []
    for word, next_word in itertools.pairwise([*arguments, ""]):
        if word.startswith(flag):
            values.append(word.removeprefix(flag) or next_word)
    return values


def _version_text(name: str, arguments: list[str]) -> str:
    if name == "nvcc":
        return f"Cuda compilation tools, release {state.request.cuda}, V{state.request.cuda}.0\n"
    if "-dumpversion" in arguments:
        return f"{_GCC_VERSION}\n"
    return f"{name} (GCC) {_GCC_VERSION}\n"


def _output_path(name: str, arguments: list[str], sources: list[str]) -> str:
    if name.endswith("ar"):
        return arguments[1]
    if outputs := _flag_values(arguments, "-o"):
        return outputs[0]
    if sources and "-c" in arguments:
        return Path(sources[0]).stem + ".o"
    return "a.out"


def _compile(name: str, arguments: list[str]) -> None:
    sources = [word for word in arguments if word.endswith(_SOURCE_SUFFIXES)]
    if name == "nvcc" and ("cu" in _flag_values(arguments, "-x") or "-x=cu" in arguments):
        cuda_sources = sources
    else:
        cuda_sources = [source for source in sources if source.endswith(".cu")]
    if re.search("-cudart[ =]shared", " ".join(arguments)):
        arguments = [*arguments, "-lcudart"]
    flags = [word for word in arguments if word.startswith(("-", "arch="))]
    compiled = Product(
        sources=products.relative_to_root(sources),
        cuda_sources=products.relative_to_root(cuda_sources),
        include_dirs=products.relative_to_root(_flag_values(arguments, "-I")),
        flags=[flag for flag in flags if not flag.startswith("-I")],
    )
    libraries = _flag_values(arguments, "-l")
    linked = products.link_inputs(arguments, libraries, _flag_values(arguments, "-L"))
    products.write(_output_path(name, arguments, sources), products.merge(compiled, *linked))


def run(name: str, arguments: list[str]) -> str:
    """Returns what the compiler prints."""
    if arguments and arguments[0] in ("--version", "-V", "-v", "-dumpversion"):
        return _version_text(name, arguments)
    if arguments == ["--list-gpu-arch"]:
        return "".join(f"compute_{code}\n" for code in state.request.arch_codes)
    if arguments == ["--list-gpu-code"]:
        return "".join(f"sm_{code}\n" for code in state.request.arch_codes)
    _compile(name, arguments)
    return ""
