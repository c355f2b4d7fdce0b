"""Reads a project's options from CMakeCache.txt, and clears it between configures."""

import re
from collections.abc import Sequence
from pathlib import Path

from recipe_gen.discovery.results import unique
from recipe_gen.discovery.static import scan

_FILE_NAME = "CMakeCache.txt"
_COMPILER_CHECK = re.compile(
    r"CMAKE_(PLATFORM_INFO_INITIALIZED|CUDA_ARCHITECTURES|MAKE_PROGRAM|EXECUTABLE_FORMAT"
    r"|\w+_COMPILER):"
    r"|\w*(HAVE|HAS|SUPPORT|WORKS|COMPILES)\w*:INTERNAL"
)
_OPTION_THAT_IS_OFF = re.compile(
    r"(?m)^(?!CMAKE_|CUDA_)(\w+):(?:BOOL|STRING|UNINITIALIZED)=(?i:OFF|FALSE|NO|0|)$"
)
_TESTED_VARIABLE = re.compile(r"(?i:if)\s*\(\s*(?:NOT |DEFINED )?(?:\$\{)?([A-Z_]+)\}?\s*\)")
_COMPARED_WITH_CUDA = re.compile(r"(\w+)\}?\"?\s+(?:STREQUAL|MATCHES)\s+\"?((?i:cuda))\b")


def clear(folder: Path) -> None:
    """Keeps only the results of compiler checks, which are slow to repeat."""
    cache = folder / _FILE_NAME
    if cache.exists():
        kept = filter(_COMPILER_CHECK.match, scan.read(cache).splitlines())
        cache.write_text("".join(f"{line}\n" for line in kept), encoding="utf-8")


def _undeclared_options(code: str, cache: str) -> list[str]:
    """The variables that the scripts test, and that nothing sets."""
    cached = set(re.findall(r"(?m)^(\w+):\w+=", cache))
    names = []
    for name in _TESTED_VARIABLE.findall(code):
        if name in cached or name.startswith("CMAKE_") or name.endswith("_FOUND"):
            continue
        if not re.search(rf"(?i:set)\s*\(\s*{name}\s+(?!\$ENV)", code):
            names.append(name)
    return names


def options(folder: Path, scripts: Sequence[Path]) -> list[str]:
    """What could be turned on, as -DNAME=VALUE."""
    cache = scan.read_if_present(folder / _FILE_NAME)
    code = re.sub(r"#.*", "", "\n".join(map(scan.read, scripts)))
    names = _OPTION_THAT_IS_OFF.findall(cache) + _undeclared_options(code, cache)
    switches = [f"-D{name}=ON" for name in names]
    comparisons = _COMPARED_WITH_CUDA.findall(code)
    choices = [f"-D{name}={value}" for name, value in comparisons if name.isupper()]
    return unique(switches + choices)
