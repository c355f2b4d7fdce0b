"""Finds where a recipe builds, and puts the forced toolchain in force just before that."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from recipe_gen.feedstock.adopt import document
from recipe_gen.feedstock.adopt.document import ON_CUDA, File, Insertion, Recipe, child, pairs

ACTIVATION = "recipe_gen_runtime/activate.sh"
_PYTHON = r"""(?:\S*python[\d.]*|"?\$\{?PYTHON\}?"?|"?\$?\{\{ *PYTHON *\}\}"?)"""
_BUILD = re.compile(
    r"""(?:^|&&|;|\bthen\b)\s*(?:\w+=(?:"[^"]*"|'[^']*'|\S*)\s+)*"""
    rf"(?:{_PYTHON}(?: +-[A-Za-ln-z])* +(?:-m +(?:pip +(?:install|wheel)|build)|setup\.py)"
    r"|pip3? +(?:install|wheel)|\S*configure[\w-]*|cmake(?! +-[EP]| +--version)"
    r"|make|ninja|meson|nvcc(?! +--version))(?![\w=.-])"
)
_VALUE = r"""("[^"]*"|'[^']*'|[^\s"']+)"""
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
    scope: tuple[
        int, ...
    ] = ()  # where each branch starts that it is in, of the shell or the recipe


def is_for_linux(condition: str) -> bool:
    return not _ELSEWHERE.search(condition) or bool(
        re.search(r"(?<!not )\b(linux|unix)", condition)
    )


def _commands(file: File, start: int, end: int, scope: tuple[int, ...]) -> Iterator[Line]:
    """Without comments and here-documents."""
    delimiter = None
    branches: list[int] = []
    for match in re.compile(r"(?:(?![ \t]*#).*(?:\\|&& *|\| *)\r?\n)*.+").finditer(
        file.text, start, end
    ):
        text = re.sub(r"\\?\r?\n", " ", match[0]).strip().removeprefix("\ufeff")
        if delimiter:
            delimiter = None if text == delimiter else delimiter
        elif text and not text.startswith("#"):
            yield Line(file, match.start(), text, scope=(*scope, *branches))
            code = text.partition(" #")[0].rstrip()
            closed, opened = (len(re.findall(pattern, code)) for pattern in (_CLOSES, _OPENS))
            branches += [match.start()] * (opened - closed)
            branches = branches[: len(branches) - max(closed - opened, 0)]
            if branches and re.search(_NEXT_BRANCH, code):
                branches[-1] = match.start()
            here = re.search(r"""(?<!<)<<-? *["']?(\w+)""", code)
            delimiter = here[1] if here else None


def selector(file: File, at: int) -> str:
    found = re.search(r"# *\[(.*)\]\s*$", file.text[at : file.line_end(at)])
    return found[1] if found else ""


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
    elif isinstance(node, ScalarNode) and is_for_linux(
        own := selector(file, node.start_mark.index)
    ):
        start, end = node.start_mark.index, node.end_mark.index
        scope += (start,) * bool(own)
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
        if "recipe_gen_runtime" not in path.relative_to(folder).parts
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
    given = {
        v.strip("\"')") for v in re.findall(rf"CMAKE_CUDA_ARCHITECTURES(?::\w+)?={_VALUE}", shell)
    }
    if not given:
        return ("CUDAARCHS", '"${CUDAARCHS:-}"') if is_set("CUDAARCHS") else None
    value = min(given)
    if variable := re.fullmatch(r"\$\{?(\w+)\}?", value):
        is_list = not re.search(rf"{variable[1]}=\W?(all|native)", shell)
        return (variable[1], f'"${{{variable[1]}:-}}"') if len(given) == 1 and is_list else None
    is_literal = len(given) == 1 and re.fullmatch(r"(\d{2,3}[af]?(-real|-virtual)?;?)+", value)
    return ("CMAKE_CUDA_ARCHITECTURES", f'"{value}"') if is_literal else None


def _before(recipe: Recipe, line: Line, command: str) -> Insertion:
    file = line.file
    start = file.line_start(line.at)
    if line.node is None:
        start += file.text.startswith("\ufeff", start)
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
    indent, own = " " * (len(lead) - len(lead.lstrip(" -")) + 2), selector(file, line.at)
    if own and not recipe.is_v1:
        item = [f"- {command}  # [({own}) and {ON_CUDA}]"]
    colon = line.at - (len(lead) - len(lead.rstrip()))
    head = f"  # [{own}]" if own and not recipe.is_v1 else ""
    return Insertion(colon, head + "".join(f"\n{indent}{text}" for text in [*item, "-"]))


def activations(
    recipe: Recipe, script: list[Line], archs: tuple[str, str] | None
) -> Iterator[tuple[File, Insertion]]:
    """One before each build command that no earlier one covers."""
    name, word = archs or ("", '""')
    if present := [line for line in script if ACTIVATION in line.text]:
        for line in present:  # which may date from before the recipe had a list
            if archs and line.text.endswith(' ""'):
                at = line.file.text.index(' ""', line.at) + 2
                yield line.file, Insertion(at, word.strip('"'))
        return
    setting = re.compile(rf"(?<![\w{{]){name}={_VALUE}")
    # The list has to be complete by then.
    settings = (
        i
        for i, line in enumerate(script)
        if archs and setting.search(line.text) and not builds(line)
    )
    after = script[max(settings, default=-1) + 1 :]
    covered: list[tuple[int, ...]] = []
    for line in list(filter(builds, after)) or filter(builds, script):
        if not any(line.scope[: len(scope)] == scope for scope in covered):
            covered.append(line.scope)
            own = setting.search(line.text) if archs else None
            command = f'source "${{RECIPE_DIR}}/{ACTIVATION}" {own[1] if own else word}'
            yield line.file, _before(recipe, line, command)
