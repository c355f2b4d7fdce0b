"""Adds the op test to each output that nvcc has a part in."""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml.nodes import SequenceNode

from recipe_gen.errors import InputError
from recipe_gen.feedstock.adopt.document import ON_CUDA, Insertion, Recipe, child, items, pairs
from recipe_gen.model.requirements import ANY_PYTHON
from recipe_gen.model.runtime_use import UNPACKERS
from recipe_gen.runtime.op_test.expectations import record_path

NVCC = re.compile(r"""compiler\( *["']cuda["'] *\)""")
_COMMAND = "python -B recipe_gen_runtime test-installed"


def _name(recipe: Recipe, package: Any) -> str:
    node = child(package, "package", "name") or child(package, "name")
    return recipe.source_of(node).strip("\"'") if node else ""


def _is_compiled(recipe: Recipe, package: Any) -> bool:
    takes_files = (
        child(package, "inherit") or child(package, "files") or child(package, "build", "files")
    )
    return package is recipe.root or bool(takes_files or NVCC.search(recipe.source_of(package)))


def _to_list(recipe: Recipe, table: Any, key: str, lines: list[str]) -> Insertion:
    """At the start of the list under a key, which is made if need be."""
    file = recipe.file
    if not pairs(table, key):
        last = table.value[0][0].start_mark
        block = "".join(
            f"{line}\n{' ' * last.column}" for line in [f"{key}:", *(f"  {line}" for line in lines)]
        )
        return Insertion(last.index, block)
    name, value = pairs(table, key)[0]
    if getattr(value, "flow_style", False) or (value.value and not isinstance(value, SequenceNode)):
        raise InputError(
            f"{file.path}:{file.line_of(name.start_mark.index)}: `{key}` is not a list with one "
            "item to a line, so nothing can be added to it. Write it as one."
        )
    indent = value.start_mark.column if value.value else name.start_mark.column + 2
    return file.lines_after(name.start_mark.index, lines, indent)


def _new_section(recipe: Recipe, package: Any, lines: list[str]) -> Insertion:
    """In the place where conda-smithy's lint wants it."""
    file, column = recipe.file, package.value[0][0].start_mark.column
    later = (key for key, _ in package.value[1:] if key.value in ("outputs", "about", "extra"))
    if key := next(later, None):
        return file.lines_after(
            file.line_start(key.start_mark.index) - 1, lines + [""] * (column == 0), column
        )
    body = re.sub(r"(\n[ \t]*(#.*|\{%.*)?\r?|[ -]*)*\Z", "", recipe.source_of(package))
    return file.lines_after(package.start_mark.index + len(body) - 1, lines, column)


def _for_v1(recipe: Recipe, package: Any, command: str, needs: list[str]) -> Iterator[Insertion]:
    test = [
        f"- if: {ON_CUDA}",
        "  then:",
        "    files:",
        "      recipe:",
        "        - recipe_gen_runtime/",
        "    requirements:",
        "      run:",
        *(f"        - {name}" for name in needs),
        "    script:",
        f"      - {command}",
    ]
    if pairs(package, "tests"):
        yield _to_list(recipe, package, "tests", test)
    else:
        yield _new_section(recipe, package, ["tests:", *(f"  {line}" for line in test)])


def _for_meta(recipe: Recipe, package: Any, command: str, needs: list[str]) -> Iterator[Insertion]:
    wanted = {"files": ["recipe_gen_runtime/"], "requires": needs, "commands": [command]}
    lines = {key: [f"- {item}  # [{ON_CUDA}]" for item in own] for key, own in wanted.items()}
    if (test := child(package, "test")) is not None and test.value:
        yield from (_to_list(recipe, test, key, own) for key, own in lines.items())
        return
    body = [
        t for key, own in lines.items() for t in (f"  {key}:", *(f"    {line}" for line in own))
    ]
    if test is None:
        yield _new_section(recipe, package, ["test:", *body])
    else:
        mark = pairs(package, "test")[0][0].start_mark
        yield recipe.file.lines_after(mark.index, body, mark.column)


def _record(recipe: Recipe, package: Any) -> Iterator[Insertion]:
    """An output that lists its files has to list the build's record of its archs too."""
    table = child(package, "build") if recipe.is_v1 else package
    table, key = (
        (child(table, "files"), "include") if child(table, "files", "include") else (table, "files")
    )
    pattern = record_path("*")
    if isinstance(child(table, key), SequenceNode):
        yield _to_list(
            recipe, table, key, [f"- {pattern}" + f"  # [{ON_CUDA}]" * (not recipe.is_v1)]
        )


def insertions(recipe: Recipe, has_archs: bool) -> Iterator[Insertion]:
    packages = [p for p in recipe.packages() if _name(recipe, p) and _is_compiled(recipe, p)] or [
        recipe.root
    ]
    names = " ".join(dict.fromkeys(_name(recipe, package) for package in packages))
    for package in packages:
        if _COMMAND in recipe.source_of(package):
            continue
        needs = (recipe.source_of(item) for item in items(child(package, "requirements", "run")))
        needs_python = not any(re.match(r"python(?![\w-])", need) for need in needs)
        yield from (_for_v1 if recipe.is_v1 else _for_meta)(
            recipe, package, f"{_COMMAND} {names}", [*[ANY_PYTHON] * needs_python, *UNPACKERS]
        )
        if has_archs and package is packages[0]:
            yield from _record(recipe, package)
