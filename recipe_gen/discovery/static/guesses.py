"""The modules that a project's files suggest, for when its build could not be asked."""

import os
import re
from pathlib import Path

from recipe_gen.discovery.findings import Extension
from recipe_gen.discovery.static.scan import read

_DEPTH = 3
_MODULE = re.compile(
    r"(?i)(?:pybind11_add_module|nanobind_add_module|Python3?_add_library)\s*\(\s*(\w+)([^)]*)"
)


def cmake_scripts(root: Path) -> list[str]:
    patterns = ("*/" * depth + "CMakeLists.txt" for depth in range(_DEPTH))
    return sorted(
        str(path.relative_to(root)) for pattern in patterns for path in root.glob(pattern)
    )


def _declared(root: Path, script: str) -> list[Extension]:
    found, text = [], re.sub(r"#.*", "", read(root / script))
    for name, rest in _MODULE.findall(text):
        files = re.findall(r"(?<![\w/}.-])[\w./-]+\.(?:cu|cpp|cc|cxx|c)\b", rest)
        sources = [os.path.normpath(Path(script).parent / file) for file in files]
        kernels = [source for source in sources if source.endswith(".cu")]
        place = re.search(
            rf"(?i:install)\s*\(\s*TARGETS\s+{name}\b[^)]*DESTINATION\s+([\w/]+)", text
        )
        package = place[1].strip("/").replace("/", ".") + "." if place else ""
        found.append(Extension(package + name, sources if kernels else [], kernels))
    return found


def extensions(root: Path, named: list[Extension]) -> list[Extension]:
    """One with no sources is taken to hold kernels."""
    if any(extension.cuda_sources for extension in named):
        return named
    declared = [
        extension for script in cmake_scripts(root) for extension in _declared(root, script)
    ]
    return (
        [Extension(e.name, []) for e in named]
        or declared
        or [Extension("TODO.name_the_module", [])]
    )
