"""The draft's [[modules]]."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

from recipe_gen.discovery.draft.toml_text import WIDTH, comment, pair
from recipe_gen.discovery.findings import Extension, Findings
from recipe_gen.discovery.infer import arch_lists, needs
from recipe_gen.discovery.infer.names import Channel
from recipe_gen.discovery.static import functions, native

_SHOWN_SOURCES = 12
_PYTHON_FILE = re.compile(r"(\w+/)*\w+(\.(cpython[\w-]*|abi3))?\.so")


def _has_device_code(root: Path, extension: Extension) -> bool:
    return not extension.sources or native.has_kernels(root, extension)


def cuda_users(root: Path, found: Findings) -> list[Extension]:
    """In a package with no kernels, the modules that show it to be a CUDA build."""
    if any(_has_device_code(root, extension) for extension in found.every_extension()):
        return []
    users = [e for e in found.extensions if e.links_cuda or e.cuda_sources]
    users = users or [e for e in found.extensions if native.needs_cuda(root, e)]
    if found.wanted.said("downloads"):  # what it calls CUDA through may be among them
        users = users or [e for e in found.extensions if "cuda" in " ".join(e.sources).lower()]
    return users


def _module(
    root: Path, found: Findings, extension: Extension, keys: Mapping[str, object]
) -> Iterator[str]:
    sources = [source for source in extension.sources if not source.startswith("..")]
    more = len(sources) - _SHOWN_SOURCES
    listed = " ".join(sources[:_SHOWN_SOURCES]) + f" and {more} more" * (more > 0)
    lines = textwrap.wrap(listed, WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    yield "\n[[modules]]"
    yield from map(comment, lines if extension.sources else ["TODO: its sources are unknown"])
    yield pair("name", extension.name)
    is_importable = not extension.sources or functions.is_importable(root, extension)
    is_plain = not is_importable and not re.search(r"\.(cpython|abi3)", extension.file)
    if extension.file and (is_plain or not _PYTHON_FILE.fullmatch(extension.file)):
        yield pair("file", f"lib/python3*/site-packages/{extension.file}")
    elif not is_importable:
        yield pair("load", "load_library")
    if condition := found.conditions.get(extension.name):
        yield pair("if", condition)
    yield from (
        pair(key, value) for key, value in keys.items() if value not in ("all", False, None)
    )
    if keys["variants"] != "cpu" and not _has_device_code(root, extension):
        yield pair("device-code", False)
    elif archs := arch_lists.of_module(extension, found):
        yield pair("archs", archs, "its own flags have no others")
    if any(arch.suffix for arch in arch_lists.own(extension, found)):
        yield pair("mixed-archs", True, "its own flags name targets like 90a")
    names = functions.of(root, extension)
    names = [name for name in names if is_importable or "::" in name]
    yield pair("functions", names, "" if names else "its sources name none for certain")


def lines(root: Path, found: Findings, channel: Channel) -> Iterator[str]:
    on_cpu, users = {e.name: e for e in found.cpu_only}, cuda_users(root, found)
    for extension in found.extensions:
        twin = on_cpu.pop(extension.name, None)
        if twin and functions.of(root, twin) != functions.of(root, extension):
            on_cpu[twin.name], twin = twin, None
        keys: dict[str, object] = {
            "variants": "all" if twin else "cuda",
            "uses-cuda": extension in users,
        }
        yield from _module(root, found, extension, keys)
    for extension in on_cpu.values():
        yield from _module(root, found, extension, {"variants": "cpu"})
    for switch, extensions in sorted(found.optional.items()):
        for extension in extensions:
            need = needs.wished(extension, found, channel)
            keys = {
                "when": switch,
                "or-when": found.master_switch != switch and found.master_switch,
                "left-out": need and need.is_absent and f"conda-forge has no {need.text}",
                "variants": "cuda",
            }
            yield from _module(root, found, extension, keys)
