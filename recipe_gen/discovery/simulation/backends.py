"""Stand-ins for the build backends that run CMake or meson, and for scikit-build's setup()."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NoReturn

from . import build_tools, products, setup_py, state, wheel_contents
from .extensions import as_strings
from .protocol import MESON_SETUP_ARGS

Settings = Mapping[str, Any]  # a backend's table under [tool] in pyproject.toml


def _build_tree() -> str:
    return f"{state.request.build_folder}/tree"


def _cmake_args() -> list[str]:
    state.record_variable("CMAKE_ARGS")
    return shlex.split(os.environ.get("CMAKE_ARGS", ""))


def _define_value(value: Any) -> str:
    """An entry of scikit-build-core's cmake.define, which may name an environment variable."""
    if isinstance(value, dict):
        state.record_variable(value["env"])
        value = os.environ.get(value["env"], value.get("default", ""))
    return ";".join(value) if isinstance(value, list) else str(value)


def _skbuild_defines(project_name: str, install_dir: str) -> dict[str, str]:
    """The variables that scikit-build-core passes to every configure."""
    defines = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_INSTALL_PREFIX": os.path.join(wheel_contents.folder(), install_dir.lstrip("/")),
        "PYTHON_EXECUTABLE": sys.executable,
        "Python_EXECUTABLE": sys.executable,
        "SKBUILD": "2",
        "SKBUILD_CORE_VERSION": "0.11.0",
        "SKBUILD_PROJECT_NAME": project_name,
        "SKBUILD_PROJECT_VERSION": state.request.version,
        "SKBUILD_PROJECT_VERSION_FULL": state.request.version,
        "SKBUILD_STATE": "wheel",
        "SKBUILD_SOABI": "cpython",
        "SKBUILD_PLATLIB_DIR": wheel_contents.folder(),
    }
    for kind in ("DATA", "HEADERS", "SCRIPTS", "NULL"):
        defines[f"SKBUILD_{kind}_DIR"] = f"{state.request.build_folder}/{kind}"
    return defines


def _remove_from_wheel(patterns: list[str]) -> None:
    """The patterns are like those of a .gitignore."""
    globs = [pattern.replace("**/", "*").strip("/") for pattern in patterns]
    for file in wheel_contents.native_files():
        if any(fnmatch(file.path, f"{glob}*") or fnmatch(file.path, f"*/{glob}") for glob in globs):
            os.remove(os.path.join(wheel_contents.folder(), file.path))


def _scikit_build_core(settings: Settings) -> NoReturn:
    name = state.request.name.replace("-", "_")
    cmake = settings.get("cmake", {})
    wheel = settings.get("wheel", {})

    defines = _skbuild_defines(name, wheel.get("install-dir", ""))
    for key, value in cmake.get("define", {}).items():
        defines[key] = _define_value(value)
    options = [f"-D{key}={value}" for key, value in defines.items()]
    options += [*cmake.get("args", ()), *_cmake_args()]
    build_tools.configure("cmake", cmake.get("source-dir", "."), _build_tree(), options, os.environ)

    for component in settings.get("install", {}).get("components") or [""]:
        build_tools.install(_build_tree(), component=component)
    _remove_from_wheel(wheel.get("exclude", []))
    packages = wheel.get("packages") or [f"src/{name}", f"python/{name}", f"./{name}"]
    for package in filter(os.path.isdir, packages):
        wheel_contents.add_package(os.path.basename(package), package, wheel_contents.folder())
    wheel_contents.report_and_finish()


def _meson_python(settings: Settings) -> NoReturn:
    state.record_variable(MESON_SETUP_ARGS)
    options = [*settings.get("args", {}).get("setup", [])]
    options += os.environ.get(MESON_SETUP_ARGS, "").split()
    build_tools.configure("meson", ".", _build_tree(), options, os.environ)
    build_tools.install(_build_tree(), wheel_contents.folder())
    wheel_contents.report_and_finish()


def _path_in_wheel(path: Path, package_dir: Mapping[str, str]) -> Path:
    """Where a file of the source tree lands, given setup()'s `package_dir`."""
    folders = {"": "", **package_dir}
    candidates = [package for package, folder in folders.items() if path.is_relative_to(folder)]
    if not candidates:
        return path
    package = max(candidates, key=lambda candidate: len(folders[candidate]))
    return Path(*package.split("."), path.relative_to(folders[package]))


def scikit_build_setup(**arguments: Any) -> NoReturn:
    """scikit-build installs into a copy of the source tree, and takes the packages from there."""
    setup_py.record_metadata(arguments)
    options = ["-DSKBUILD=TRUE", f"-DPYTHON_EXECUTABLE={sys.executable}"]
    options += [*as_strings(arguments.get("cmake_args")), *_cmake_args()]
    source = arguments.get("cmake_source_dir", ".")
    build_tools.configure("cmake", source, _build_tree(), options, os.environ)

    staged = f"{state.request.build_folder}/staged"
    build_tools.install(_build_tree(), os.path.join(staged, arguments.get("cmake_install_dir", "")))
    for path, product in products.shared_libraries(staged):
        destination = _path_in_wheel(Path(path), arguments.get("package_dir") or {})
        products.write(wheel_contents.folder() / destination, product)
    wheel_contents.report_and_finish()


# By `build-backend` in pyproject.toml. A project with any other is built as setuptools would.
BACKENDS: Mapping[str, Callable[[Settings], None]] = {
    "scikit_build_core.build": _scikit_build_core,
    "mesonpy": _meson_python,
}
