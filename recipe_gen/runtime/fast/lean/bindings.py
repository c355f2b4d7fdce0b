"""Finds the project's Python bindings, without which a device pass is the same for every Python."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ..origins import PROJECT
from . import kinds
from .declarations import Declaration
from .reachability import IMPLICITLY_CALLED

_PYTHON_NAME = re.compile(r"\b(?:_?Py[A-Z_]|THP[A-Z]|pybind11\b|py\s*::|python\s*::)")
_PYTHON_NAMESPACES = ("py", "pybind11", "python")
_ON_GPU = re.compile(r"__attribute__\(\((?:global|device|constant|managed)\)\)")
_FUNCTIONS_AND_VARIABLES = (*kinds.FUNCTIONS, kinds.VARIABLE, kinds.ALWAYS)


def mentions_python(declaration: Declaration) -> bool:
    return bool(_PYTHON_NAME.search(declaration.usage.uses.mentions))


def opens_python_namespace(declaration: Declaration) -> bool:
    """Whether it is the project's `using namespace` for one of pybind11's, or an alias of that."""
    if declaration.kind != kinds.USING_NAMESPACE or declaration.origin != PROJECT:
        return False
    is_alias = bool(declaration.names[0])
    return not is_alias and declaration.names[-1] in _PYTHON_NAMESPACES


def _with_their_users(
    positions: set[int], project: Mapping[int, Declaration], words: Mapping[int, set[str]]
) -> set[int]:
    """Those declarations, and all that name one of them, directly or not."""
    closure, latest = set(positions), positions
    while latest:
        names = {name for position in latest for name in project[position].names}
        latest = {position for position in project.keys() - closure if names & words[position]}
        closure |= latest
    return closure


def _gpu_names(project: Mapping[int, Declaration], words: Mapping[int, set[str]]) -> set[str]:
    """The project's kernels and GPU variables, and its templates, which may launch kernels."""
    names: set[str] = set()
    for position, declaration in project.items():
        head = declaration.text.partition("{")[0]
        if "template" in words[position] or _ON_GPU.search(head):
            names.update(declaration.names)
    return names


def _is_named_only_in(name: str, part: str, text: str) -> bool:
    if part.count(name) == text.count(name):
        return True
    word = re.compile(rf"{name}\b(?<!\w{name})")
    return len(word.findall(part)) == len(word.findall(text))


def find_skippable(declarations: Sequence[Declaration], text: str) -> set[int]:
    """The positions of the project's code that uses Python, if a device pass has no use for any.

    That is so for plain functions and variables that nothing else in the file names, and that name
    no kernel, GPU variable or template of the project's. The host pass compiles them.
    """
    project = {
        position: declaration
        for position, declaration in enumerate(declarations)
        if declaration.origin == PROJECT and declaration.kind not in kinds.STRUCTURE
    }
    python_users = {position for position in project if mentions_python(project[position])}
    if not python_users:
        return set()
    words = {position: set(project[position].usage.uses.words.split()) for position in project}
    bindings = _with_their_users(python_users, project, words)

    bindings_text = "\n".join(project[position].text for position in bindings)
    if "<<<" in bindings_text or _ON_GPU.search(bindings_text):
        return set()
    gpu_names = _gpu_names(project, words)
    for position in bindings:
        kind, names = project[position].kind, project[position].names
        if kind not in _FUNCTIONS_AND_VARIABLES or words[position] & gpu_names:
            return set()
        if not names or IMPLICITLY_CALLED.intersection(names):
            return set()
        if not all(_is_named_only_in(name, bindings_text, text) for name in names):
            return set()
    return bindings
