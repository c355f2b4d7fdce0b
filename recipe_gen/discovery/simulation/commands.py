"""setuptools is the real one, but for the steps that compile, copy sources or pack a wheel."""

import contextlib
import distutils.command.build_ext
import distutils.core
import functools
import glob
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import setuptools
from setuptools import Extension
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.command.egg_info import egg_info
from setuptools.command.install import install as install_command

from . import build_tools, is_own, machine, products, seen, world

__all__ = ["Extension", "bdist_wheel", "build_ext"]
_METADATA = ("name", "version", "description", "url", "license", "python_requires")
_LISTS = ("install_requires", "setup_requires", "packages", "classifiers")
_DIRECTIVE = re.compile(r"(?m)^#\s*distutils\s*:\s*(sources|libraries|include_dirs)\s*=(.*)")
_STEPS = ("build", "build_ext", "build_py", "build_clib", "install", "install_lib")


def _linking(library: str, name: str, sources: Any, *rest: Any, **options: Any) -> Extension:
    libraries = [*(options.pop("libraries", None) or ()), library]
    return Extension(name, list(map(str, sources)), *rest, libraries=libraries, **options)


torch_extension = functools.partial(_linking, "torch")
plug_in_extension = functools.partial(_linking, "cudart")


class Pybind11Extension(Extension):  # type: ignore[misc]
    def __init__(self, name: str, sources: Any, *rest: Any, **options: Any) -> None:
        super().__init__(name, list(map(str, sources)), *rest, **options)


class BuildExtension(build_ext):  # type: ignore[misc]
    use_ninja = True

    def __init__(self, *arguments: Any, **_: Any) -> None:
        super().__init__(*arguments)

    @classmethod
    def with_options(cls, **_: Any) -> type:
        return cls


def _cython_module(file: str) -> Iterator[str]:
    """The parts of its name, from the last."""
    yield Path(file).stem
    for folder in Path(file).absolute().parents:
        if not any(folder.glob("__init__.p*")):
            return
        yield folder.name


def cythonize(given: Any, *_: Any, **__: Any) -> list[Extension]:
    found = []
    for item in given if isinstance(given, (list, tuple)) else [given]:
        extension = Extension("*", [item]) if isinstance(item, str) else item
        if "*" not in extension.name:
            found.append(extension)
            continue
        for file in sorted(glob.glob(extension.sources[0], recursive=True)):
            found.append(own := Extension("", []))
            vars(own).update(vars(extension), sources=[file, *extension.sources[1:]])
            own.name = ".".join(reversed(list(_cython_module(file))))
    return found


def _words(values: Any) -> list[str]:
    return list(map(str, values.splitlines() if isinstance(values, str) else values or ()))


def _product(extension: Any) -> products.Product:
    lists = {k: _words(getattr(extension, k)) for k in ("sources", "libraries", "include_dirs")}
    for file in [s for s in lists["sources"] if s.endswith(".pyx") and os.path.isfile(s)]:
        for key, value in _DIRECTIVE.findall(Path(file).read_text(errors="replace")):
            lists[key] += re.findall(r"[^\s,\[\]'\"]+", value)
    flags = extension.extra_compile_args or ()
    groups = flags.values() if isinstance(flags, dict) else [flags]
    inputs = _words(extension.extra_objects) + _words(extension.extra_link_args)
    own = {
        "sources": products.relative(lists["sources"]),
        "cuda_sources": products.relative(s for s in lists["sources"] if s.endswith(".cu")),
        "include_dirs": products.relative(lists["include_dirs"]),
        "flags": [
            *(flag for group in groups for flag in _words(group)),
            *(f"-D{name}" for name, *_ in extension.define_macros or ()),
            *(f"-l{name}" for name in lists["libraries"]),
            *inputs,
        ],
    }
    linked = products.linked(inputs, lists["libraries"], _words(extension.library_dirs))
    return products.merged(own, *linked)


def wheel_folder() -> str:
    return f"{world['build']}/wheel"


def add_package(name: str, source: str, folder: str = "") -> None:
    """With the libraries that the build has put among its sources."""
    own = Path(folder or wheel_folder(), *name.split("."))
    own.mkdir(parents=True, exist_ok=True)
    seen.setdefault("setup", {}).setdefault("packages", []).append(name)
    for path, product in products.under(source):
        products.write(own / path, product)


def _in(folder: str) -> list[dict[str, Any]]:
    return [{**product, "name": "", "file": path} for path, product in products.under(folder)]


def finish_with(folder: str) -> NoReturn:
    seen["extensions"] = _in(folder)
    products.Finished.action()


def _build_extension(self: Any, extension: Any) -> None:
    path = self.get_ext_fullpath(extension.name)
    if extension.sources or not os.path.exists(path):  # else setuptools finds it up to date
        products.write(path, _product(extension))


def _build_py(self: Any) -> None:
    for package in (name for name in self.packages or () if "." not in name):
        add_package(package, self.get_package_dir(package), self.build_lib)


def _install(self: Any) -> None:
    self.run_command("install_lib")


def _bdist_wheel(self: Any) -> None:
    self.run_command("build")
    step = self.reinitialize_command("install", reinit_subcommands=True)
    step.skip_build, step.compile, step.single_version_externally_managed = True, False, True
    step.root, step.install_lib = world["build"], "/wheel"
    self.run_command("install")


def _describe(arguments: dict[str, Any]) -> None:
    found = {key: arguments[key] for key in _METADATA if isinstance(arguments.get(key), str)}
    lists = {key: _words(arguments[key]) for key in _LISTS if arguments.get(key)}
    for key, own in (arguments.get("extras_require") or {}).items():
        if key.startswith(":"):  # no extra, only a marker
            marked = [f"{text}; {key[1:]}" for text in _words(own) if text.strip()]
            lists["install_requires"] = [*lists.get("install_requires", ()), *marked]
    if arguments.get("use_scm_version"):
        lists["setup_requires"] = [*lists.get("setup_requires", ()), "setuptools-scm"]
    urls = arguments.get("project_urls") or {}
    seen.setdefault("setup", {}).update(found, **lists, urls=list(map(str, urls.values())))


def _distribution(arguments: dict[str, Any]) -> Any:
    kept = {k: v for k, v in arguments.items() if k not in ("use_scm_version", "setup_requires")}
    kept |= {"script_name": "setup.py", "version": world["version"]}
    distribution = kept.pop("distclass", setuptools.Distribution)(kept)
    with contextlib.suppress(Exception):  # such as a version that only git knows
        distribution.parse_config_files()
    if distribution.ext_modules and not arguments.get("ext_modules"):
        seen["extensions"] = list(_declared(distribution.ext_modules, distribution.ext_package))
    distribution.get_option_dict("build")["build_base"] = ("", world["build"])
    distribution.set_defaults()
    _describe({**vars(distribution.metadata), **vars(distribution), "version": None})
    return distribution


def _declared(extensions: Iterable[Any], package: str | None) -> Iterator[dict[str, Any]]:
    for extension in extensions:
        name = ".".join(filter(None, [package, extension.name.replace("/", ".")]))
        yield {**_product(extension), "name": name}


def _is_overridden(arguments: dict[str, Any]) -> bool:
    classes = (arguments.get("cmdclass") or {}).items()
    steps = (base for name, own in classes if name in _STEPS for base in own.__mro__)
    methods = (method for step in steps for method in vars(step).values())
    return any(is_own(m.__code__.co_filename) for m in methods if hasattr(m, "__code__"))


def setup(**arguments: Any) -> NoReturn:
    """The project's own commands run if they may be what builds the kernels."""
    _describe(arguments)
    of_plug_ins = [arguments.pop(key) for key in list(arguments) if key.endswith("_extensions")]
    if more := [own for given in of_plug_ins for own in given if isinstance(own, Extension)]:
        arguments["ext_modules"] = [*(arguments.get("ext_modules") or ()), *more]
    extensions = arguments.get("ext_modules") or ()
    seen["extensions"] = declared = list(_declared(extensions, arguments.get("ext_package")))
    is_plain = all(extension["sources"] for extension in declared)
    has_kernels = any(extension["cuda_sources"] for extension in declared)
    is_indirect = not is_plain or (not has_kernels and _is_overridden(arguments))
    if is_indirect or world["is_whole"]:
        try:
            _distribution(arguments).run_command("bdist_wheel")
        except BaseException:
            if is_indirect and (seen.get("calls") or not (declared and is_plain)):
                raise
        else:
            if is_indirect and (built := _in(wheel_folder())):
                seen["extensions"] = built
            elif is_indirect and not seen.get("calls"):
                seen["extensions"] = [extension for extension in declared if extension["sources"]]
    products.Finished.action()


def scikit_build_setup(**arguments: Any) -> NoReturn:
    _describe(arguments)
    machine.note_variable("CMAKE_ARGS")
    options = ["-DSKBUILD=TRUE", f"-DPYTHON_EXECUTABLE={sys.executable}"]
    options += [
        *_words(arguments.get("cmake_args")),
        *shlex.split(os.environ.get("CMAKE_ARGS", "")),
    ]
    tree, staged = f"{world['build']}/tree", f"{world['build']}/staged"
    build_tools.configure(
        "cmake", arguments.get("cmake_source_dir", "."), tree, options, os.environ
    )
    build_tools.install(tree, os.path.join(staged, arguments.get("cmake_install_dir", "")))
    # It installs into a copy of the source tree, from which the packages are then taken.
    places = {"": "", **(arguments.get("package_dir") or {})}
    for path, product in products.under(staged):
        within = [
            (name, place) for name, place in places.items() if Path(path).is_relative_to(place)
        ]
        name, place = max(within, key=lambda pair: len(pair[1]), default=("", ""))
        products.write(
            Path(wheel_folder(), *name.split("."), Path(path).relative_to(place)), product
        )
    finish_with(wheel_folder())


def install() -> None:
    vars(setuptools)["setup"] = vars(distutils.core)["setup"] = setup
    # Without Cython, setuptools would look for a .c file in place of each .pyx.
    vars(setuptools.extension)["_have_cython"] = lambda: True
    replaced: list[tuple[type, str, Any]] = [
        (distutils.command.build_ext.build_ext, "build_extension", _build_extension),
        (build_ext, "build_extension", _build_extension),
        (build_py, "run", _build_py),
        (egg_info, "run", lambda _: None),
        (install_command, "run", _install),
        (bdist_wheel, "run", _bdist_wheel),
    ]
    for step, name, method in replaced:
        setattr(step, name, method)
