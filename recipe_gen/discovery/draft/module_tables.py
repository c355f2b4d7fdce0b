"""The draft's [[modules]]."""

import textwrap
from collections.abc import Iterator

from recipe_gen.discovery.draft.toml_text import WIDTH, comment, pair
from recipe_gen.discovery.infer.modules import Module

_MAX_LISTED_SOURCES = 12


def _source_comments(module: Module) -> list[str]:
    if not module.sources:
        return [comment("TODO: its sources are unknown")]
    sources = [source for source in module.sources if not source.startswith("..")]
    text = " ".join(sources[:_MAX_LISTED_SOURCES])
    if len(sources) > _MAX_LISTED_SOURCES:
        text += f" and {len(sources) - _MAX_LISTED_SOURCES} more"
    lines = textwrap.wrap(text, WIDTH - len("# "), break_long_words=False, break_on_hyphens=False)
    return [comment(line) for line in lines]


def table(module: Module) -> Iterator[str]:
    """A key that has its default value is left out."""
    yield "\n[[modules]]"
    yield from _source_comments(module)
    keys = {
        "name": module.name,
        "file": module.file,
        "load": module.load,
        "if": module.condition,
        "when": module.when,
        "or-when": module.or_when,
        "left-out": module.left_out,
        "variants": None if module.variants == "all" else module.variants,
        "uses-cuda": module.uses_cuda,
    }
    yield from (pair(key, value) for key, value in keys.items() if value)
    if not module.device_code:
        yield pair("device-code", False)
    if module.archs:
        yield pair("archs", module.archs, "the project builds this module for no other arch")
    if module.mixed_archs:
        yield pair("mixed-archs", True, "its flags name arch-specific targets, such as 90a")
    note = "" if module.functions else "none could be read from its sources"
    yield pair("functions", module.functions, note)
