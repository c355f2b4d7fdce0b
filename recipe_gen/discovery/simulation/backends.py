"""What scikit-build-core and meson-python do with their tables of pyproject.toml."""

import fnmatch
import os
import shlex
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from . import build_tools, commands, machine, products, world

SETUP_ARGS = "setup-args"  # in a world's environment, it stands for meson-python's config setting


def _define(value: Any) -> str:
    if isinstance(value, dict):
        machine.note_variable(value["env"])
        value = os.environ.get(value["env"], value.get("default", ""))
    return ";".join(value) if isinstance(value, list) else str(value)


def _scikit_build_core(tool: Mapping[str, Any]) -> NoReturn:
    settings, name = tool.get("scikit-build", {}), world["name"].replace("-", "_")
    cmake, wheel, folder = (
        settings.get("cmake", {}),
        settings.get("wheel", {}),
        commands.wheel_folder(),
    )
    given = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_INSTALL_PREFIX": os.path.join(folder, wheel.get("install-dir", "").lstrip("/")),
        **dict.fromkeys(("PYTHON_EXECUTABLE", "Python_EXECUTABLE"), sys.executable),
        "SKBUILD": "2",
        "SKBUILD_CORE_VERSION": "0.11.0",
        "SKBUILD_PROJECT_NAME": name,
        "SKBUILD_PROJECT_VERSION": world["version"],
        "SKBUILD_PROJECT_VERSION_FULL": world["version"],
        "SKBUILD_STATE": "wheel",
        "SKBUILD_SOABI": "cpython",
        "SKBUILD_PLATLIB_DIR": folder,
        **{
            f"SKBUILD_{k}_DIR": f"{world['build']}/{k}"
            for k in ("DATA", "HEADERS", "SCRIPTS", "NULL")
        },
    }
    given |= {key: _define(value) for key, value in cmake.get("define", {}).items()}
    machine.note_variable("CMAKE_ARGS")
    options = [*(f"-D{key}={value}" for key, value in given.items()), *cmake.get("args", ())]
    options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    tree = f"{world['build']}/tree"
    build_tools.configure("cmake", cmake.get("source-dir", "."), tree, options, os.environ)
    for component in settings.get("install", {}).get("components") or [""]:
        build_tools.install(tree, component=component)
    for path, _ in list(products.under(folder)):
        patterns = (pattern.replace("**/", "*").strip("/") for pattern in wheel.get("exclude", ()))
        if any(fnmatch.fnmatch(path, f"{p}*") or fnmatch.fnmatch(path, f"*/{p}") for p in patterns):
            os.remove(os.path.join(folder, path))
    packages = wheel.get("packages") or [f"{p}/{name}" for p in ("src", "python", ".")]
    for package in filter(os.path.isdir, packages):
        commands.add_package(os.path.basename(package), package)
    commands.finish_with(folder)


def _meson_python(tool: Mapping[str, Any]) -> NoReturn:
    machine.note_variable(SETUP_ARGS)
    options = tool.get("meson-python", {}).get("args", {}).get("setup", [])
    tree, asked = f"{world['build']}/tree", os.environ.get(SETUP_ARGS, "").split()
    build_tools.configure("meson", ".", tree, [*options, *asked], os.environ)
    build_tools.install(tree, commands.wheel_folder())
    commands.finish_with(commands.wheel_folder())


BACKENDS = {"scikit_build_core.build": _scikit_build_core, "mesonpy": _meson_python}
