"""Guesses a project's modules from its files, for when its build could not be run."""

import os
import re
from pathlib import Path

from recipe_gen.discovery.results import Extension
from recipe_gen.discovery.static.scan import read

_CMAKE_SCRIPTS = ("CMakeLists.txt", "*/CMakeLists.txt", "*/*/CMakeLists.txt")
_CMAKE_MODULE = re.compile(
    r"(?i)(?:pybind11_add_module|nanobind_add_module|Python3?_add_library)\s*\(\s*(\w+)([^)]*)"
)
_SOURCE_FILE = re.compile(r"(?<![\w/}.-])[\w./-]+\.(?:cu|cpp|cc|cxx|c)\b")


def cmake_scripts(root: Path) -> list[str]:
    paths = [path for pattern in _CMAKE_SCRIPTS for path in root.glob(pattern)]
    return sorted(str(path.relative_to(root)) for path in paths)


def _installed_name(target: str, code: str) -> str:
    rule = re.search(rf"(?i:install)\s*\(\s*TARGETS\s+{target}\b[^)]*DESTINATION\s+([\w/]+)", code)
    if not rule:
        return target
    package = rule[1].strip("/").replace("/", ".")
    return f"{package}.{target}"


def _cmake_modules(root: Path, script: str) -> list[Extension]:
    code = re.sub(r"#.*", "", read(root / script))
    modules = []
    for target, arguments in _CMAKE_MODULE.findall(code):
        name = _installed_name(target, code)
        files = _SOURCE_FILE.findall(arguments)
        sources = [os.path.normpath(Path(script).parent / file) for file in files]
        if cuda_sources := [source for source in sources if source.endswith(".cu")]:
            modules.append(Extension(name=name, sources=sources, cuda_sources=cuda_sources))
        else:
            modules.append(Extension(name=name))
    return modules


def extensions(root: Path, declared: list[Extension]) -> list[Extension]:
    """`declared` are those that setup() named. One with no sources is taken to hold kernels."""
    if any(extension.cuda_sources for extension in declared):
        return declared
    if declared:
        return [Extension(name=extension.name) for extension in declared]
    modules = [module for script in cmake_scripts(root) for module in _cmake_modules(root, script)]
    return modules or [Extension(name="TODO.name_the_module")]
