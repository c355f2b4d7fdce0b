"""Stands in for torch, and for each other package that a build imports."""

import importlib.metadata
import importlib.util
import os
import sys
import types
from collections.abc import Callable
from typing import Any, cast

from packaging.requirements import Requirement
from packaging.version import parse

from . import machine, torch, wishes, world
from .unknown import Unknown

_VERSIONS = {"numpy": "2.3.0", "cython": "3.1.0", "pybind11": "3.0.0", "scipy": "1.16.0"}
_PROCESSOR = {"arch": "X86_64", "flags": ["sse4_2", "avx", "avx2", "fma", "f16c"]}


def _version(name: str) -> str:
    versions = {**_VERSIONS, "torch": f"{world['torch']}.0"}
    if name.lower() in versions and name.lower() in map(str.lower, _roots()):
        return versions[name.lower()]
    return importlib.metadata.distribution(name).version


def _roots() -> set[str]:
    return {"torch", "wheel", *world["stand_ins"], *wishes.granted("import")}


def _lazy(name: str) -> Callable[[], Any]:
    """A name in commands.py. That imports setuptools, which CMake's questions can do without."""
    return lambda: getattr(importlib.import_module(".commands", __package__), name)


_LAZY = {
    "torch.utils.cpp_extension.BuildExtension": _lazy("BuildExtension"),
    "torch.utils.cpp_extension.CUDAExtension": _lazy("torch_extension"),
    "torch.utils.cpp_extension.CppExtension": _lazy("torch_extension"),
    "pybind11.setup_helpers.Pybind11Extension": _lazy("Pybind11Extension"),
    "pybind11.setup_helpers.build_ext": _lazy("build_ext"),
    "Cython.Build.cythonize": _lazy("cythonize"),
    "Cython.Build.build_ext": _lazy("build_ext"),
    "Cython.Distutils.build_ext": _lazy("build_ext"),
    "Cython.Distutils.Extension": _lazy("Extension"),
    "Cython.Distutils.extension.Extension": _lazy("Extension"),
    "wheel.bdist_wheel.bdist_wheel": _lazy("bdist_wheel"),
    "skbuild.setup": _lazy("scikit_build_setup"),
}


def _known() -> dict[str, dict[str, Any]]:
    def distribution(name: str) -> Any:
        return types.SimpleNamespace(version=(text := _version(name)), parsed_version=parse(text))

    def requirements(lines: Any) -> list[Requirement]:
        given = lines.splitlines() if isinstance(lines, str) else lines
        return [Requirement(text) for line in given if (text := line.partition("#")[0].strip())]

    include = {"get_include": lambda *_, **__: f"{world['home']}/include"}
    return {
        **torch.modules(),
        "numpy": {**include, "__version__": _VERSIONS["numpy"]},
        "pybind11": {**include, "__version__": _VERSIONS["pybind11"]},
        "Cython": {"__version__": _VERSIONS["cython"]},
        "psutil": {
            "cpu_count": lambda *_, **__: 2,
            "virtual_memory": lambda: types.SimpleNamespace(available=2**33, total=2**33),
        },
        "cpuinfo": {"get_cpu_info": lambda: _PROCESSOR},
        "requests": dict.fromkeys(("get", "head"), machine.download),
        "pkg_resources": {
            "parse_version": parse,
            "parse_requirements": requirements,
            "get_distribution": distribution,
            "DistributionNotFound": importlib.metadata.PackageNotFoundError,
        },
    }


class _Importer:
    def __init__(self) -> None:
        self.known, self.roots = _known(), _roots()
        names = [*self.known, *(name.rpartition(".")[0] for name in _LAZY)]
        self.packages = {
            name.rsplit(".", n)[0] for name in names for n in range(name.count(".") + 1)
        }

    def find_spec(self, name: str, *_: Any) -> Any:
        if name.partition(".")[0] not in self.roots or name in torch.ABSENT:
            return None
        file = f"{world['home']}/{name}/__init__.py"
        return importlib.util.spec_from_file_location(
            name, file, loader=cast("Any", self), submodule_search_locations=[os.path.dirname(file)]
        )

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        def missing(attribute: str) -> Any:
            name = f"{module.__name__}.{attribute}"
            if name in _LAZY:
                return _LAZY[name]()
            if name in self.packages:
                return importlib.import_module(name)
            if name in torch.ABSENT:
                raise AttributeError(name)
            if attribute.lower() == "cudaextension":
                return _lazy("plug_in_extension")()
            if attribute == "__version__":
                # A recipe gets the newest.
                return wishes.granted("import").get(module.__name__) or "999.0"
            return Unknown(module.__name__).__getattr__(attribute)

        vars(module).update(self.known.get(module.__name__, {}), __getattr__=missing)


def install() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] in _roots()]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Importer())
    vars(importlib.metadata)["version"] = _version
