"""Stand-ins for the extension classes of torch, pybind11 and Cython, and what each would build."""

import functools
import glob
import os
import re
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from . import products
from .protocol import Product

_CYTHON_DIRECTIVE = re.compile(r"(?m)^#\s*distutils\s*:\s*(sources|libraries|include_dirs)\s*=(.*)")


def as_strings(values: Any) -> list[str]:
    """setuptools takes a list, a text with one item on each line, or None."""
    if isinstance(values, str):
        return values.splitlines()
    return [str(value) for value in values or ()]


def _extension_linking(
    library: str, name: str, sources: Any, *rest: Any, **options: Any
) -> Extension:
    libraries = [*(options.pop("libraries", None) or ()), library]
    return Extension(name, list(map(str, sources)), *rest, libraries=libraries, **options)


torch_extension = functools.partial(_extension_linking, "torch")
# For a CUDAExtension class from any other package.
cuda_extension = functools.partial(_extension_linking, "cudart")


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


def _cython_module_name(file: str) -> str:
    parts = [Path(file).stem]
    for folder in Path(file).absolute().parents:
        if not any(folder.glob("__init__.p*")):
            break
        parts.insert(0, folder.name)
    return ".".join(parts)


def _expand_wildcard(template: Extension) -> list[Extension]:
    """One extension for each file that matches the template's first source."""
    pattern, *other_sources = template.sources
    extensions = []
    for file in sorted(glob.glob(pattern, recursive=True)):
        extension = Extension("", [])
        vars(extension).update(vars(template))
        extension.name = _cython_module_name(file)
        extension.sources = [file, *other_sources]
        extensions.append(extension)
    return extensions


def cythonize(module_list: Any, *_: Any, **__: Any) -> list[Extension]:
    if not isinstance(module_list, (list, tuple)):
        module_list = [module_list]
    extensions = []
    for item in module_list:
        extension = Extension("*", [item]) if isinstance(item, str) else item
        if "*" in extension.name:
            extensions += _expand_wildcard(extension)
        else:
            extensions.append(extension)
    return extensions


def _cython_directives(sources: list[str]) -> dict[str, list[str]]:
    """What the `# distutils:` comments of .pyx files add to their extension."""
    directives: dict[str, list[str]] = {"sources": [], "libraries": [], "include_dirs": []}
    for source in sources:
        if source.endswith(".pyx") and os.path.isfile(source):
            text = Path(source).read_text(encoding="utf-8-sig", errors="replace")
            for key, value in _CYTHON_DIRECTIVE.findall(text):
                directives[key] += re.findall(r"[^\s,\[\]'\"]+", value)
    return directives


def _compile_flags(extension: Any) -> list[str]:
    arguments = extension.extra_compile_args or ()
    # torch takes one list for each compiler.
    groups = arguments.values() if isinstance(arguments, dict) else [arguments]
    flags = [flag for group in groups for flag in as_strings(group)]
    return flags + [f"-D{macro[0]}" for macro in extension.define_macros or ()]


def to_product(extension: Any) -> Product:
    directives = _cython_directives(as_strings(extension.sources))
    sources = as_strings(extension.sources) + directives["sources"]
    libraries = as_strings(extension.libraries) + directives["libraries"]
    include_dirs = as_strings(extension.include_dirs) + directives["include_dirs"]
    link_arguments = as_strings(extension.extra_objects) + as_strings(extension.extra_link_args)
    compiled = Product(
        sources=products.relative_to_root(sources),
        cuda_sources=products.relative_to_root(file for file in sources if file.endswith(".cu")),
        include_dirs=products.relative_to_root(include_dirs),
        flags=[*_compile_flags(extension), *(f"-l{name}" for name in libraries), *link_arguments],
    )
    linked = products.link_inputs(link_arguments, libraries, as_strings(extension.library_dirs))
    return products.merge(compiled, *linked)
