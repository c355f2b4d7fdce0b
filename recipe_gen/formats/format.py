"""What a format is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from recipe_gen.files.output import Layout
from recipe_gen.model.manifest import Manifest
from recipe_gen.model.matrix import Flags
from recipe_gen.model.plan import Plan
from recipe_gen.model.variant import Variant

Reader = Callable[[str], str | None]  # the present text of a file that is shared with its owner


@dataclass(frozen=True)
class Format:
    layout: Layout
    variants: Callable[[Manifest, Flags], list[Variant]]  # those that its ecosystem can build
    files: Callable[[Plan, Reader], dict[str, str]]
    summary: Callable[[Plan, Path], Iterable[str]]
    recipe: str | None = None  # the file that conda-forge's bot edits
    adapted: Callable[[Manifest], Manifest] = lambda manifest: manifest  # to its ecosystem
