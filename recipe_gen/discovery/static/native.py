"""What an extension's C++ and CUDA sources show: its kernels, its libraries, what is missing."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from recipe_gen.discovery import workspace
from recipe_gen.discovery.results import Extension
from recipe_gen.discovery.static import includes, preprocessor
from recipe_gen.discovery.static.scan import read, read_if_present
from recipe_gen.model import toolkits

_HEADER_THAT_NEEDS_CUDA = re.compile(r"(ATen|c10)/cuda/.*|cuda\.h")
_KERNEL = re.compile(r"__global__|<<<|\b(thrust|cub)::")
# These neither define a kernel nor launch one.
_HEADER_WITHOUT_KERNELS = re.compile(
    r"\w+|(std\w*|string|math|assert|time|unistd|inttypes|limits|float|memory|Python)\.h"
    r"|cooperative_groups\.h"
    r"|(cuda|cublas|cufft|cusparse|cusolver|nvrtc)\w*\.h|(pybind11|nanobind|numpy|sys)/.*"
    r"|torch/(extension|script|torch|types)\.h"
)
_KERNEL_TEMPLATE_DECLARATION = re.compile(
    r"\btemplate\s*<[^;{}]*>[^;{}]*\b__global__\b[^;{}]*\)\s*;"
)
_MAX_SEARCHED_FILES = 200


def cuda_libraries(*, headers: Collection[str] = (), links: Collection[str] = ()) -> list[str]:
    """The CUDA libraries that have one of these headers, or one of these names after -l."""
    link_names = {link.removesuffix("_static") for link in links}
    return [
        library.name
        for library in toolkits.libraries()
        if link_names.intersection(library.links)
        or any(re.fullmatch(library.headers, header) for header in headers)
    ]


def _needs_toolkit(root: Path, extension: Extension) -> bool:
    if extension.cuda_sources or extension.links_cuda:
        return True
    headers = includes.closure(root, extension, only_certain=True).external_headers
    if cuda_libraries(headers=headers):
        return True
    return any(map(_HEADER_THAT_NEEDS_CUDA.fullmatch, headers))


def needs_cuda(root: Path, *extensions: Extension) -> bool:
    """Whether any of them cannot be built without the toolkit."""
    return any(_needs_toolkit(root, extension) for extension in extensions)


def has_kernels(root: Path, extension: Extension) -> bool:
    """What nvcc compiles is taken to have some, unless its text shows that it has none."""
    sources = {root / source for source in extension.cuda_sources}
    if not sources:
        return False
    if not all(source.is_file() and source.stat().st_size for source in sources):
        return True  # the build generates it
    cuda_part = replace(extension, sources=extension.cuda_sources)
    for file in includes.closure(root, cuda_part).files:
        code = preprocessor.STRING_OR_COMMENT.sub("", read(file))
        # A header's device functions come to nothing until a kernel calls them.
        if _KERNEL.search(code) or (file in sources and "__device__" in code):
            return True
    headers = includes.closure(root, cuda_part, only_certain=True).external_headers
    return not all(map(_HEADER_WITHOUT_KERNELS.fullmatch, headers))


def launches_across_files(root: Path, extension: Extension) -> bool:
    """Whether a kernel template is declared without its body."""
    sources = extension.cuda_sources[:_MAX_SEARCHED_FILES]
    texts = (read_if_present(root / source) for source in sources)
    return any(map(_KERNEL_TEMPLATE_DECLARATION.search, texts))


def _looks_like_project_header(name: str, source: Path) -> bool:
    return name.startswith((".", f"{source.stem}.")) or bool(re.fullmatch(r"\w+\.cuh", name))


def _missing_headers(source: Path, include_dirs: list[Path]) -> list[str]:
    folders = (source.parent, *include_dirs)
    candidates = [
        include.name
        for include in includes.in_file(source)
        if include.is_quoted
        and _looks_like_project_header(include.name, source)
        and not includes.resolve(include.name, folders)
    ]
    if not candidates:
        return []
    code = preprocessor.certain_code(read(source), frozenset())
    return [name for name in candidates if f'"{name}"' in code]


def missing_files(root: Path, extension: Extension) -> list[str]:
    """Its absent sources, and the absent headers that can only have been the project's own."""
    include_dirs = [root / name for name in extension.include_dirs]
    missing = set()
    for source in extension.sources:
        if f"/{workspace.STAND_INS}/" in source:
            continue
        if (root / source).is_file():
            missing.update(_missing_headers(root / source, include_dirs))
        else:
            missing.add(source)
    return sorted(missing)
