"""A hand-written recipe as a tree that knows where in the text each of its nodes is."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from recipe_gen.errors import InputError
from recipe_gen.feedstock.adopt import spelling
from recipe_gen.files import output

SIZE_LIMIT = 2**20
ON_CUDA = 'linux and cuda_compiler_version != "None"'


class Insertion(NamedTuple):
    at: int
    text: str


class File(NamedTuple):
    path: Path
    text: str

    def line_of(self, at: int) -> int:
        return self.text.count("\n", 0, at) + 1

    def line_start(self, at: int) -> int:
        return self.text.rfind("\n", 0, at) + 1

    def line_end(self, at: int) -> int:
        """Where the next line starts."""
        return self.text.find("\n", at) + 1 or len(self.text)

    def lines_after(self, at: int, lines: Iterable[str], indent: int) -> Insertion:
        end = self.line_end(at)
        block = "".join(f"{' ' * indent}{line}\n" for line in lines)
        return Insertion(end, block if self.text[end - 1] == "\n" else f"\n{block}")

    def with_insertions(self, insertions: Iterable[Insertion]) -> bytes:
        newline, pieces, done = "\r\n" if "\r\n" in self.text else "\n", [], 0
        for at, new in sorted(insertions, key=lambda insertion: insertion.at):
            pieces += [self.text[done:at], new.replace("\n", newline)]
            done = at
        return "".join([*pieces, self.text[done:]]).encode(errors="surrogateescape")


class Recipe(NamedTuple):
    file: File
    root: Any
    is_v1: bool

    def source_of(self, node: Any) -> str:
        return self.file.text[node.start_mark.index : node.end_mark.index]

    def packages(self) -> list[Any]:
        """The node of each output, or else the recipe's own."""
        return list(items(child(self.root, "outputs"))) or [self.root]


def read(path: Path) -> File:
    if path.stat().st_size > SIZE_LIMIT:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a recipe or a script.")
    return File(path, spelling.migrated(output.read(path) or ""))


def _without_jinja(text: str) -> str:
    """meta.yaml as YAML, with every character in its place."""
    text = re.sub(r"(?s)\{%.*?%\}|\{#.*?#\}", lambda match: re.sub(r"[^\r\n]", " ", match[0]), text)
    return re.sub(r"\{\{.*?\}\}", lambda match: "x" * len(match[0]), text)


def load(feedstock: Path) -> Recipe:
    names = ("recipe/recipe.yaml", "recipe/meta.yaml", "recipe.yaml", "meta.yaml")
    places = [feedstock / name for name in names] if feedstock.is_dir() else [feedstock]
    if (path := next(filter(Path.is_file, places), None)) is None:
        raise InputError(f"{feedstock} holds no recipe.yaml or meta.yaml, in recipe/ or by itself.")
    file, is_v1 = read(path), path.name != "meta.yaml"
    if output.is_generated(file.text):
        raise InputError(f"recipe-gen wrote {path}, which has the op test already. Use `render`.")
    try:
        root = YAML(pure=True).compose(file.text if is_v1 else _without_jinja(file.text))
    except (YAMLError, RecursionError) as error:
        raise InputError(
            f"{path} cannot be read as YAML: {' '.join(str(error).split())[:300]}"
        ) from None
    if not (child(root, "package") or child(root, "outputs")):
        raise InputError(f"{path} has neither `package` nor `outputs`, so it is no recipe.")
    return Recipe(file, root, is_v1)


def pairs(node: Any, key: str) -> list[tuple[Any, Any]]:
    """meta.yaml may have a key several times, under different selectors."""
    return (
        [pair for pair in node.value if pair[0].value == key]
        if isinstance(node, MappingNode)
        else []
    )


def child(node: Any, *keys: str) -> Any:
    for key in keys:
        node = next((value for _, value in pairs(node, key)), None)
    return node


def items(node: Any) -> Iterator[Any]:
    """Those of a list, with each branch of an if."""
    if isinstance(node, SequenceNode):
        for item in node.value:
            yield from items(item)
    elif pairs(node, "if"):
        yield from (item for branch in ("then", "else") for item in items(child(node, branch)))
    elif isinstance(node, Node) and not (isinstance(node, ScalarNode) and not node.value):
        yield node
