"""What a declaration refers to, with each function body in it counted apart."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from . import scanner, syntax

WITH_BRACES = "{"  # marks the name of a call, of any kind, that has an argument in braces

# The first alternative passes over a member's name after a dot.
_MENTION = re.compile(r"\.(?<=[\w)\]]\.)\w+\b(?!::)|([A-Za-z_]\w*(?:\s*::\s*\w+)*)", re.ASCII)
_BARE_CALL = re.compile(r"(?:[-(,=;{}?!|+*/<)\[]|[^-]>|&&| :|return)\s*(\w+)(?=\s*[(<])", re.ASCII)
_CALL_WITH_BRACES = re.compile(r"\b(\w+)\s*\((?=(?:[^;(){]|\([^();]*\))*\{)", re.ASCII)
# Their bodies may matter to a type, a constant or the GPU, with no call that the host emits.
_ALWAYS_NEEDS_BODY = re.compile(
    r"\b(?:const(?:expr|eval)|auto)\b|\(\((?:device|[^)]*\b_*(?:used|(?:con|de)structor))"
)
_IS_VIRTUAL = re.compile(r"\b(?:virtual|override|final)\b")


class Uses(NamedTuple):
    """Each is a set of names, joined by spaces because one string is quick to load."""

    mentions: str  # the names that are looked up, each with its qualifiers
    calls: str  # the calls with no qualifier, which may find a function by its arguments
    words: str  # every identifier and keyword


class Body(NamedTuple):
    """A function body that can be left out if nothing uses `name`."""

    name: str  # empty for a constructor, a destructor or an operator, which are used unnamed
    start: int
    end: int
    is_template: bool
    uses: Uses


class Usage(NamedTuple):
    uses: Uses  # outside of `bodies`
    bodies: list[Body]

    def to_plain(self) -> Any:
        """As the built-in types that marshal can store."""
        return tuple(self.uses), [(*body[:-1], tuple(body.uses)) for body in self.bodies]

    @staticmethod
    def from_plain(plain: Any) -> Usage:
        uses, plain_bodies = plain
        bodies = [
            Body(name, start, end, is_template, Uses(*body_uses))
            for name, start, end, is_template, body_uses in plain_bodies
        ]
        return Usage(Uses(*uses), bodies)


def _find_uses(code: str, more_words: Iterable[str] = ()) -> Uses:
    mentions = {"".join(mention.split()) for mention in set(_MENTION.findall(code))}
    calls = set(_BARE_CALL.findall(code))
    calls.update(WITH_BRACES + name for name in _CALL_WITH_BRACES.findall(code))
    words = {*syntax.words(code), *more_words}
    return Uses(" ".join(mentions), " ".join(calls), " ".join(words))


def find_usage(code: str, separate_bodies: bool) -> Usage:
    """`code` is one masked declaration."""
    if not separate_bodies or "(" not in code:
        return Usage(_find_uses(code), [])
    bodies, virtual_names = [], set()
    remainder, position = [], 0  # the code without its functions' names and bodies
    for function in scanner.functions(syntax.mask_requires_expressions(code)):
        name, start, end = function.name, function.body_start, function.body_end
        is_used_unnamed = name == syntax.OPERATOR or function.is_constructor_or_destructor
        if _IS_VIRTUAL.search(function.head):
            virtual_names.add(name)  # the class's vtable uses it
        if function.name_start is not None and not is_used_unnamed:
            remainder.append(code[position : function.name_start])  # to declare is not to use
            position = function.name_start + len(name)
        if start < end and not _ALWAYS_NEEDS_BODY.search(function.head):
            remainder.append(code[position:start])
            position = end
            is_template = "template" in code[:40] or "template" in function.head
            uses = _find_uses(function.head.partition("(")[2] + code[start:end])
            bodies.append(Body("" if is_used_unnamed else name, start, end, is_template, uses))
    remainder.append(code[position:])
    return Usage(_find_uses(" ; ".join(remainder), virtual_names), bodies)
