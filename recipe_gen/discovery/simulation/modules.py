"""An importer that supplies a stand-in for torch, and for each other package that a build needs."""

import importlib.metadata
import importlib.util
import os
import pkgutil
import sys
import types
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from typing import Any, cast

from packaging.requirements import Requirement
from packaging.version import parse

from . import machine, optional_dependencies, state, torch
from .unknown import Unknown

_VERSIONS = {"numpy": "2.3.0", "cython": "3.1.0", "pybind11": "3.0.0", "scipy": "1.16.0"}
_NEWEST_VERSION = "999.0"  # of any other package, since a recipe gets the newest
_PROCESSOR = {"arch": "X86_64", "flags": ["sse4_2", "avx", "avx2", "fma", "f16c"]}

# Attributes that need setuptools, which is slow to import, and where each is defined. They are
# loaded on first use, because CMake's many calls of Python need none of them.
_BUILD_EXT = "setuptools.command.build_ext:build_ext"
_LAZY_ATTRIBUTES = {
    "torch.utils.cpp_extension.BuildExtension": f"{__package__}.extensions:BuildExtension",
    "torch.utils.cpp_extension.CUDAExtension": f"{__package__}.extensions:torch_extension",
    "torch.utils.cpp_extension.CppExtension": f"{__package__}.extensions:torch_extension",
    "pybind11.setup_helpers.Pybind11Extension": f"{__package__}.extensions:Pybind11Extension",
    "pybind11.setup_helpers.build_ext": _BUILD_EXT,
    "Cython.Build.cythonize": f"{__package__}.extensions:cythonize",
    "Cython.Build.build_ext": _BUILD_EXT,
    "Cython.Distutils.build_ext": _BUILD_EXT,
    "Cython.Distutils.Extension": "setuptools:Extension",
    "Cython.Distutils.extension.Extension": "setuptools:Extension",
    "wheel.bdist_wheel.bdist_wheel": "setuptools.command.bdist_wheel:bdist_wheel",
    "skbuild.setup": f"{__package__}.backends:scikit_build_setup",
}


def _stand_in_packages() -> set[str]:
    provided = optional_dependencies.provided("import")
    return {"torch", "wheel", *state.request.stand_in_modules, *provided}


def _installed_version(name: str) -> str:
    versions = {**_VERSIONS, "torch": f"{state.request.torch}.0"}
    if name.lower() in versions and name.lower() in map(str.lower, _stand_in_packages()):
        return versions[name.lower()]
    return importlib.metadata.distribution(name).version


def _get_distribution(name: str) -> types.SimpleNamespace:
    version = _installed_version(name)
    return types.SimpleNamespace(version=version, parsed_version=parse(version))


def _parse_requirements(lines: str | Iterable[str]) -> list[Requirement]:
    if isinstance(lines, str):
        lines = lines.splitlines()
    without_comments = (line.partition("#")[0].strip() for line in lines)
    return [Requirement(text) for text in without_comments if text]


def _get_include(*_: Any, **__: Any) -> str:
    return f"{state.request.toolkit_folder}/include"


def _known_modules() -> torch.Modules:
    return {
        **torch.modules(),
        "numpy": {"get_include": _get_include, "__version__": _VERSIONS["numpy"]},
        "pybind11": {"get_include": _get_include, "__version__": _VERSIONS["pybind11"]},
        "Cython": {"__version__": _VERSIONS["cython"]},
        "psutil": {
            "cpu_count": lambda *_, **__: 2,
            "virtual_memory": lambda: types.SimpleNamespace(available=2**33, total=2**33),
        },
        "cpuinfo": {"get_cpu_info": lambda: _PROCESSOR},
        "requests": {"get": machine.refuse_download, "head": machine.refuse_download},
        "pkg_resources": {
            "parse_version": parse,
            "parse_requirements": _parse_requirements,
            "get_distribution": _get_distribution,
            "DistributionNotFound": importlib.metadata.PackageNotFoundError,
        },
    }


def _with_parents(module_names: Iterable[str]) -> set[str]:
    names = set()
    for name in module_names:
        while name:
            names.add(name)
            name = name.rpartition(".")[0]
    return names


class _Importer:
    def __init__(self) -> None:
        self.packages = _stand_in_packages()
        self.known_modules = _known_modules()
        lazy_modules = [name.rpartition(".")[0] for name in _LAZY_ATTRIBUTES]
        self.submodules = _with_parents([*self.known_modules, *lazy_modules])

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages or name in torch.ABSENT:
            return None
        file = f"{state.request.toolkit_folder}/{name}/__init__.py"
        return importlib.util.spec_from_file_location(
            name, file, loader=cast("Any", self), submodule_search_locations=[os.path.dirname(file)]
        )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module).update(self.known_modules.get(module.__name__, {}))
        vars(module)["__getattr__"] = lambda name: self._other_attribute(module.__name__, name)

    def _other_attribute(self, module_name: str, attribute: str) -> Any:
        full_name = f"{module_name}.{attribute}"
        if full_name in _LAZY_ATTRIBUTES:
            return pkgutil.resolve_name(_LAZY_ATTRIBUTES[full_name])
        if full_name in self.submodules:
            return importlib.import_module(full_name)
        if full_name in torch.ABSENT:
            raise AttributeError(full_name)
        if attribute.lower() == "cudaextension":
            return pkgutil.resolve_name(f"{__package__}.extensions:cuda_extension")
        if attribute == "__version__":
            return optional_dependencies.provided("import").get(module_name) or _NEWEST_VERSION
        return Unknown(module_name).__getattr__(attribute)


def install() -> None:
    importer = _Importer()
    for name in list(sys.modules):
        if name.partition(".")[0] in importer.packages:
            del sys.modules[name]
    sys.meta_path.insert(0, importer)
    vars(importlib.metadata)["version"] = _installed_version
