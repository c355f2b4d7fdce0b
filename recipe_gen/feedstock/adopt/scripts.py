"""Finds where a recipe builds, and puts the forced toolchain in force just before that."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from recipe_gen.feedstock.adopt import document
from recipe_gen.feedstock.adopt.document import ON_CUDA, File, Insertion, Recipe, child, pairs
from recipe_gen.model.runtime_package import FOLDER

_PYTHON = r"""(?:\S*python[\d.]*|"?\$\{?PYTHON\}?"?|"?\$?\{\{ *PYTHON *\}\}"?)"""
_BUILD = re.compile(
    r"""(?:^|&&|;|\bthen\b)\s*(?:\w+=(?:"[^"]*"|'[^']*'|\S*)\s+)*"""
    rf"(?:{_PYTHON}(?: +-[A-Za-ln-z])* +(?:-m +(?:pip +(?:install|wheel)|build)|setup\.py)"
    r"|pip3? +(?:install|wheel)|\S*configure[\w-]*|cmake(?! +-[EP]| +--version)"
    r"|make|ninja|meson|nvcc(?! +--version))(?![\w=.-])"
)
_VALUE = r"""("[^"]*"|'[^']*'|[^\s"']+)"""
_LOGICAL_LINE = re.compile(r"(?:(?![ \t]*#).*(?:\\|&& *|\| *)\r?\n)*.+")  # with its continuations
_OPENS = r"^(?:if|case|for|while)\b|\{%-? *if\b|[ )][({]$|^[({]$"
_CLOSES = r"\b(?:fi|esac|done)$|\bendif\b|^[})]$"
_NEXT_BRANCH = r"^(?:else|elif)\b|;;$|\{%-? *el"
_ELSEWHERE = re.compile(r"(?<!not )\bwin(64)?\b|not unix|not linux|(?<!not )\bosx\b")


class Line(NamedTuple):
    """A command of a build script, with its continuation lines."""

    file: File
    at: int
    text: str
    node: Any = None  # if the line is all of a scalar in the recipe: that scalar
    in_list: bool = False
    # Where each branch starts that the line is in, of the shell or of the recipe.
    scope: tuple[int, ...] = ()


def is_for_linux(condition: str) -> bool:
    names_linux = re.search(r"(?<!not )\b(linux|unix)", condition)
    return bool(names_linux) or not _ELSEWHERE.search(condition)


def _branches_after(code: str, at: int, branches: list[int]) -> list[int]:
    """Where each open branch of the shell starts, once this line of code has run."""
    opened = len(re.findall(_OPENS, code))
    closed = len(re.findall(_CLOSES, code))
    branches = list(branches)
    for _ in range(opened - closed):
        branches.append(at)
    for _ in range(min(closed - opened, len(branches))):
        branches.pop()
    if branches and re.search(_NEXT_BRANCH, code):
        branches[-1] = at
    return branches


def _commands(file: File, start: int, end: int, scope: tuple[int, ...]) -> Iterator[Line]:
    """Without comments and here-documents."""
    here_document_end = None
    branches: list[int] = []
    for match in _LOGICAL_LINE.finditer(file.text, start, end):
        text = re.sub(r"\\?\r?\n", " ", match[0]).strip().removeprefix("\ufeff")
        if here_document_end:
            if text == here_document_end:
                here_document_end = None
        elif text and not text.startswith("#"):
            yield Line(file, match.start(), text, scope=(*scope, *branches))
            code = text.partition(" #")[0].rstrip()
            branches = _branches_after(code, match.start(), branches)
            if here_document := re.search(r"""(?<!<)<<-? *["']?(\w+)""", code):
                here_document_end = here_document[1]


def selector(file: File, at: int) -> str:
    match = re.search(r"# *\[(.*)\]\s*$", file.text[at : file.line_end(at)])
    return match[1] if match else ""


def _inline(
    recipe: Recipe, node: Any, scope: tuple[int, ...] = (), in_list: bool = False
) -> Iterator[Line]:
    file = recipe.file
    if isinstance(node, SequenceNode):
        for item in node.value:
            yield from _inline(recipe, item, scope, not node.flow_style)
    elif isinstance(node, MappingNode):
        condition = getattr(child(node, "if"), "value", "")
        for key in ("then", "else") if is_for_linux(condition) else ("else",):
            if branch := child(node, key):
                yield from _inline(recipe, branch, (*scope, branch.start_mark.index))
        if not re.search(r"python|perl|nu|cmd", getattr(child(node, "interpreter"), "value", "")):
            yield from _inline(recipe, child(node, "content"), scope)
    elif isinstance(node, ScalarNode):
        start, end = node.start_mark.index, node.end_mark.index
        condition = selector(file, start)
        if not is_for_linux(condition):
            return
        if condition:
            scope = (*scope, start)
        if node.style == "|":
            yield from _commands(file, file.line_end(start), end, scope)
        else:
            text = " ".join(recipe.source_of(node).lstrip(">-").split())
            text = text[1:-1] if node.style in ('"', "'") else text
            yield Line(file, start, text, node, in_list, scope)


def _script_nodes(recipe: Recipe) -> list[Any]:
    units = [recipe.root, child(recipe.root, "cache"), *recipe.packages()]
    tables = {id(table): table for unit in units for table in (child(unit, "build"), unit)}
    return [node for table in tables.values() for _, node in pairs(table, "script")]


def _is_named(script: Path, text: str) -> bool:
    """recipe.yaml may leave out the ending."""
    stem = re.escape(script.stem)
    return bool(re.search(rf"""(?<![\w.-]){stem}\.sh\b|file: *['"]?{stem}(?![\w.-])""", text))


def find(recipe: Recipe) -> list[list[Line]]:
    """Each script that builds on Linux: those in the recipe, and the files that it or they name."""
    nodes, folder = _script_nodes(recipe), recipe.file.path.parent
    scripts = [list(_inline(recipe, node)) for node in nodes]
    named = " ".join(["build.sh", *map(recipe.source_of, nodes)])
    unseen = sorted(
        path
        for path in folder.rglob("*.sh")
        if path.relative_to(folder).parts[0] not in (FOLDER, "forcing")  # the runtime's own
    )
    while path := next((path for path in unseen if _is_named(path, named)), None):
        unseen.remove(path)
        file = document.read(path)
        scripts.append(list(_commands(file, 0, len(file.text), ())))
        named += " ".join(
            re.findall(r"(?m)(?:^\s*(?:source|\.|bash|sh) |^\s*\"?\$\{?RECIPE_DIR).*", file.text)
        )
    return scripts


def builds(line: Line) -> bool:
    return bool(_BUILD.search(line.text))


def arch_list(recipe: Recipe, scripts: list[list[Line]]) -> tuple[str, str] | None:
    """The name of the recipe's own arch list, and a shell word for its value."""
    shell = "\n".join(line.text for script in scripts for line in script)
    text = re.sub(r"(?m)^\s*#.*", "", recipe.file.text)

    def is_set(name: str) -> bool:
        return bool(
            re.search(rf"(?<![\w{{]){name}=", shell) or re.search(rf"(?m)^[ -]*{name} *[:=]", text)
        )

    if re.search(
        r"(?i)(ARCH_LIST|CUDAARCHS|ARCHITECTURES) *[:=]\W*(all|native|common)", shell + text
    ):
        return None
    if is_set("TORCH_CUDA_ARCH_LIST"):
        return "TORCH_CUDA_ARCH_LIST", '"${TORCH_CUDA_ARCH_LIST:-}"'
    values = {
        v.strip("\"')") for v in re.findall(rf"CMAKE_CUDA_ARCHITECTURES(?::\w+)?={_VALUE}", shell)
    }
    if not values:
        return ("CUDAARCHS", '"${CUDAARCHS:-}"') if is_set("CUDAARCHS") else None
    value = min(values)
    if variable := re.fullmatch(r"\$\{?(\w+)\}?", value):
        is_list = not re.search(rf"{variable[1]}=\W?(all|native)", shell)
        return (variable[1], f'"${{{variable[1]}:-}}"') if len(values) == 1 and is_list else None
    is_literal = len(values) == 1 and re.fullmatch(r"(\d{2,3}[af]?(-real|-virtual)?;?)+", value)
    return ("CMAKE_CUDA_ARCHITECTURES", f'"{value}"') if is_literal else None


def _before(recipe: Recipe, line: Line, command: str) -> Insertion:
    file = line.file
    start = file.line_start(line.at)
    if line.node is None:
        if file.text.startswith("\ufeff", start):
            start += 1
        margin = re.findall(r"^[ \t]*", file.text[start : file.line_end(start)])[0]
        return Insertion(start, f"{margin}{command}\n")
    # Such a script may run on Windows too.
    item = (
        [f"- if: {ON_CUDA}", f"  then: {command}"]
        if recipe.is_v1
        else [f"- {command}  # [{ON_CUDA}]"]
    )
    lead = file.text[start : line.at]
    if line.in_list:
        indent = " " * lead.rindex("-")
        return Insertion(start, "".join(f"{indent}{text}\n" for text in item))
    # The scalar becomes the last item of a list. Its selector has to hold for all of that.
    indent = " " * (len(lead) - len(lead.lstrip(" -")) + 2)
    condition = "" if recipe.is_v1 else selector(file, line.at)
    after_key = ""
    if condition:
        item = [f"- {command}  # [({condition}) and {ON_CUDA}]"]
        after_key = f"  # [{condition}]"
    after_colon = line.at - (len(lead) - len(lead.rstrip()))
    return Insertion(after_colon, after_key + "".join(f"\n{indent}{text}" for text in [*item, "-"]))


def activations(
    recipe: Recipe, script: list[Line], archs: tuple[str, str] | None, activation: str
) -> Iterator[tuple[File, Insertion]]:
    """One before each build command that no earlier one covers."""
    name, word = archs or ("", '""')
    activated = [line for line in script if activation in line.text]
    for line in activated:
        if archs and line.text.endswith(' ""'):  # it dates from before the recipe had a list
            between_quotes = line.file.text.index(' ""', line.at) + 2
            yield line.file, Insertion(between_quotes, word.strip('"'))
    if activated:
        return

    # The arch list has to be complete before the toolchain is activated.
    assignment = re.compile(rf"(?<![\w{{]){name}={_VALUE}")
    first_candidate = 0
    for index, line in enumerate(script):
        if archs and assignment.search(line.text) and not builds(line):
            first_candidate = index + 1
    build_lines = [line for line in script[first_candidate:] if builds(line)]
    covered_scopes: list[tuple[int, ...]] = []
    for line in build_lines or filter(builds, script):
        if any(line.scope[: len(scope)] == scope for scope in covered_scopes):
            continue
        covered_scopes.append(line.scope)
        inline_list = assignment.search(line.text) if archs else None
        command = f"{activation} {inline_list[1] if inline_list else word}"
        yield line.file, _before(recipe, line, command)
