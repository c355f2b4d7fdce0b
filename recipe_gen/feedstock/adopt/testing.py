"""Adds the op test, and what it requires, to each output that nvcc has a part in."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ruamel.yaml.nodes import SequenceNode

from recipe_gen.errors import InputError
from recipe_gen.feedstock.adopt.document import ON_CUDA, Insertion, Recipe, child, items, pairs
from recipe_gen.feedstock.adopt.spelling import Spelling
from recipe_gen.model.requirements import ANY_PYTHON
from recipe_gen.model.runtime_use import UNPACKERS
from recipe_gen.runtime.op_test.expectations import record_path

NVCC = re.compile(r"""compiler\( *["']cuda["'] *\)""")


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
        if column == 0:  # a top section ends with an empty line
            lines = [*lines, ""]
        return file.lines_after(file.line_start(key.start_mark.index) - 1, lines, column)
    body = re.sub(r"(\n[ \t]*(#.*|\{%.*)?\r?|[ -]*)*\Z", "", recipe.source_of(package))
    return file.lines_after(package.start_mark.index + len(body) - 1, lines, column)


def _for_v1(
    recipe: Recipe, package: Any, command: str, needs: list[str], files: Sequence[str]
) -> Iterator[Insertion]:
    test = [f"- if: {ON_CUDA}", "  then:"]
    if files:
        test += ["    files:", "      recipe:", *(f"        - {name}" for name in files)]
    test += ["    requirements:", "      run:", *(f"        - {name}" for name in needs)]
    test += ["    script:", f"      - {command}"]
    if pairs(package, "tests"):
        yield _to_list(recipe, package, "tests", test)
    else:
        yield _new_section(recipe, package, ["tests:", *(f"  {line}" for line in test)])


def _for_meta(
    recipe: Recipe, package: Any, command: str, needs: list[str], files: Sequence[str]
) -> Iterator[Insertion]:
    entries = {"files": files, "requires": needs, "commands": [command]}
    lists = {
        key: [f"- {entry}  # [{ON_CUDA}]" for entry in values]
        for key, values in entries.items()
        if values
    }
    test = child(package, "test")
    if test is not None and test.value:
        for key, lines in lists.items():
            yield _to_list(recipe, test, key, lines)
        return
    body = []
    for key, lines in lists.items():
        body += [f"  {key}:", *(f"    {line}" for line in lines)]
    if test is None:
        yield _new_section(recipe, package, ["test:", *body])
    else:
        mark = pairs(package, "test")[0][0].start_mark
        yield recipe.file.lines_after(mark.index, body, mark.column)


def _record(recipe: Recipe, package: Any) -> Iterator[Insertion]:
    """An output that lists its files has to list the build's record of its archs too."""
    table = child(package, "build") if recipe.is_v1 else package
    key = "files"
    if child(table, "files", "include"):
        table, key = child(table, "files"), "include"
    if isinstance(child(table, key), SequenceNode):
        selector = "" if recipe.is_v1 else f"  # [{ON_CUDA}]"
        yield _to_list(recipe, table, key, [f"- {record_path('*')}{selector}"])


def _requires_python(recipe: Recipe, package: Any) -> bool:
    requirements = items(child(package, "requirements", "run"))
    return any(re.match(r"python(?![\w-])", recipe.source_of(item)) for item in requirements)


def insertions(recipe: Recipe, has_archs: bool, spelling: Spelling) -> Iterator[Insertion]:
    compiled = [p for p in recipe.packages() if _name(recipe, p) and _is_compiled(recipe, p)]
    packages = compiled or [recipe.root]
    names = " ".join(dict.fromkeys(_name(recipe, package) for package in packages))
    add_test = _for_v1 if recipe.is_v1 else _for_meta
    for package in packages:
        if spelling.test_command in recipe.source_of(package):
            continue
        needs = [*UNPACKERS, *spelling.requirements]
        if not _requires_python(recipe, package):
            needs.insert(0, ANY_PYTHON)
        command = f"{spelling.test_command} {names}"
        yield from add_test(recipe, package, command, needs, spelling.test_files)
        if has_archs and package is packages[0]:
            yield from _record(recipe, package)


def build_requirements(recipe: Recipe, spelling: Spelling) -> Iterator[Insertion]:
    """The runtime's package, in each list of build requirements that has nvcc."""
    builds = [recipe.root, child(recipe.root, "cache"), *items(child(recipe.root, "outputs"))]
    for build in builds:
        tools = child(build, "requirements", "build")
        if tools is None or not NVCC.search(recipe.source_of(tools)):
            continue
        for requirement in spelling.requirements:
            if requirement.split()[0] in recipe.source_of(tools):
                continue
            if recipe.is_v1:
                lines = [f"- if: {ON_CUDA}", f"  then: {requirement}"]
            else:
                lines = [f"- {requirement}  # [{ON_CUDA}]"]
            yield _to_list(recipe, child(build, "requirements"), "build", lines)
