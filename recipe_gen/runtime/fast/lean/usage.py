"""What a declaration refers to, and what each function body in it does."""

from __future__ import annotations

import re
from typing import List, NamedTuple, Tuple  # noqa: UP035

from . import declarations as d

Words = Tuple[str, str, str]  # noqa: UP006
# The declaration's own Facts and each Body, as the plain tuples that can be stored.
Usage = Tuple[Words, List[Tuple[str, int, int, bool, Words]]]  # noqa: UP006


class Facts(NamedTuple):
    """Each has spaces between its words."""

    mentions: str  # the names that are looked up, each with its qualifiers
    calls: str  # those with no qualifier, which may find a function by its arguments
    words: str


class Body(NamedTuple):
    name: str  # whose use needs it; none for a constructor or an operator
    start: int
    end: int
    is_template: bool
    facts: Words


BRACED = "{"  # before the name of a call, of any kind, with an argument in braces
_MENTION = re.compile(r"\.(?<=[\w)\]]\.)\w+\b(?!::)|([A-Za-z_]\w*(?:\s*::\s*\w+)*)", re.ASCII)
_BARE_CALL = re.compile(r"(?:[-(,=;{}?!|+*/<)\[]|[^-]>|&&| :|return)\s*(\w+)(?=\s*[(<])", re.ASCII)
_BRACED_CALL = re.compile(r"\b(\w+)\s*\((?=(?:[^;(){]|\([^();]*\))*\{)", re.ASCII)
# Their bodies may matter to a type, a constant or the GPU, with no call that the host emits.
_NEEDS_BODY = re.compile(
    r"\b(?:const(?:expr|eval)|auto)\b|\(\((?:device|[^)]*\b_*(?:used|(?:con|de)structor))"
)
_IS_VIRTUAL = re.compile(r"\b(?:virtual|override|final)\b")


def _facts(code: str, more: set[str] | None = None) -> Words:
    mentions = {"".join(mention.split()) for mention in set(_MENTION.findall(code))}
    calls = {*_BARE_CALL.findall(code), *(BRACED + name for name in _BRACED_CALL.findall(code))}
    return " ".join(mentions), " ".join(calls), " ".join({*d.words(code), *(more or ())})


def of(code: str, is_divided: bool) -> Usage:
    """`code` is one masked declaration."""
    if not (is_divided and "(" in code):
        return _facts(code), []
    rest, position, virtual = [], 0, set()
    bodies = []
    for function in d.functions(d.without_requirements(code)):
        name, start, end = function.name, function.body_start, function.body_end
        is_template = "template" in code[:40] or "template" in function.head
        is_implied = name == d.OPERATOR or function.is_special
        if _IS_VIRTUAL.search(function.head):
            virtual.add(name)
        if function.name_start >= 0 and not is_implied:  # to declare a function is not to use it
            rest.append(code[position : function.name_start])
            position = function.name_start + len(name)
        if start < end and not _NEEDS_BODY.search(function.head):
            rest.append(code[position:start])
            position = end
            facts = _facts(function.head.partition("(")[2] + code[start:end])
            bodies.append(("" if is_implied else name, start, end, is_template, facts))
    return _facts(" ; ".join([*rest, code[position:]]), virtual), bodies
