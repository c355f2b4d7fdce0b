"""Finds where declarations begin and end in preprocessed C++, by counting brackets."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from . import kinds, syntax
from .classify import Meaning, classify
from .syntax import words

_NOT_SPACE = re.compile(r"\S")
_SCOPE_HEAD = re.compile(
    r'\s*(?:extern\s*""\s*|(?P<inline>inline\s+)?namespace\b(?P<names>[\w\s:]*))'
)
# What may follow braces that were not the function's body after all, as in `A() : x{1}, y{2} {}`.
_CONTINUATION = re.compile(r"\s*(?:[,{;.(&|>=]|catch\b)")
_ANY_PRAGMA = re.compile(r"\n#(?! *\d).*")
# Any but those that apply to the declaration after them.
_STANDALONE_PRAGMA = re.compile(r"\n#(?! *\d|pragma (?:omp|\w*(?:exec_check|hd_warning))).*")
_POINTER_DECLARATOR = re.compile(r"\(\s*(?:[*&]|[\w:]+::\*)")
_NOT_A_RESULT_TYPE = re.compile(
    r"\b(?:public|private|protected|template|inline|explicit|virtual)\b"
)


class Piece(NamedTuple):
    """A stretch of text at namespace scope."""

    start: int
    end: int
    meaning: Meaning


class Function(NamedTuple):
    name: str
    name_start: int | None  # None for a friend, and where the name cannot be located
    body_start: int
    body_end: int  # equal to body_start if it has no body
    head: str
    is_constructor_or_destructor: bool


def _ends_with_semicolon(head: str) -> bool:
    """Whether a declaration goes on after its braces, as a class does and a function does not."""
    flat = syntax.flatten(syntax.clean_head(head))
    return "(" not in flat or ("=" in flat and "<" not in flat)


def _find_end(code: str, head: re.Match[str]) -> int | None:
    """The end of the declaration that has this head. None if the code ends first."""
    if head["terminator"] == ";":
        return head.end()
    needs_semicolon = _ends_with_semicolon(head[0][:-1])
    position = head.end() - 1
    while braces := syntax.GROUP.match(code, position):
        if not (needs_semicolon or _CONTINUATION.match(code, braces.end())):
            return braces.end()
        rest = syntax.HEAD.match(code, braces.end())
        if rest is None:
            break
        if rest["terminator"] == ";":
            return rest.end()
        position = rest.end() - 1
    return None


def _scope_opening(head: re.Match[str]) -> Meaning | None:
    """Its meaning, if the head opens a namespace or an extern "C" block."""
    text = head[0][:-1]
    if head["terminator"] != "{" or not ("namespace" in text or text.startswith("extern")):
        return None
    scope = _SCOPE_HEAD.fullmatch(syntax.ATTRIBUTES.sub(" ", text))
    if scope is None:
        return None
    names = tuple(words(scope["names"] or ""))
    return Meaning(kinds.OPEN, names, is_inline_namespace=bool(scope["inline"]))


def _read_piece(code: str, start: int) -> Piece | None:
    if code[start] == "}":
        return Piece(start, start + 1, Meaning(kinds.CLOSE))
    head = syntax.HEAD.match(code, start)
    if head is None:
        return None
    if opening := _scope_opening(head):
        return Piece(start, head.end(), opening)
    end = _find_end(code, head)
    if end is None:
        return None
    body = code[head.end() - 1 : end] if head["terminator"] == "{" else ""
    return Piece(start, end, classify(head[0][:-1], body))


def scan(text: str, is_kept_whole: bool) -> list[Piece] | None:
    """Cuts a text into pieces. None if it ends within a declaration.

    A pragma that applies to the next declaration is part of that, unless all the text will be kept.
    """
    pragma_pattern = _ANY_PRAGMA if is_kept_whole else _STANDALONE_PRAGMA
    code = syntax.mask_requires_expressions(syntax.mask(text))
    pieces, position = [], 0
    while True:
        next_code = _NOT_SPACE.search(code, position)
        start = next_code.start() if next_code else len(code)
        for pragma in pragma_pattern.finditer(text, position, start):
            pieces.append(Piece(pragma.start() + 1, pragma.end(), Meaning(kinds.PRAGMA)))
            position = pragma.end()
        if next_code is None:
            return pieces
        piece = _read_piece(code, start)
        if piece is None:
            return None
        attached_pragma = text.find("\n#pragma", position, start)
        if attached_pragma >= 0 and piece.meaning.kind not in (kinds.OPEN, kinds.CLOSE):
            piece = piece._replace(start=attached_pragma + 1)
        pieces.append(piece)
        position = piece.end


def _body_span(code: str, first_brace: int, end: int) -> tuple[int, int]:
    """The body is the last group of a definition, after any member initializers."""
    *_, last_group = syntax.GROUP.finditer(code, first_brace, end)
    return last_group.span() if last_group[0].startswith("{") else (end, end)


def _read_function(code: str, head: re.Match[str], flat: str, end: int) -> Function | None:
    declarator = syntax.DECLARATOR.search(flat) if "(" in flat else None
    if declarator is None or declarator["next"] != "(":
        return None
    written_head = head[0][:-1]
    call = syntax.find_call(declarator["name"], written_head)
    if "typedef" in flat or (call and _POINTER_DECLARATOR.match(call["parens"])):
        return None  # what stands before the brackets is a type
    body_start, body_end = end, end
    if head["terminator"] == "{" and "try" not in words(flat[declarator.end() :]):
        body_start, body_end = _body_span(code, head.end() - 1, end)
    name_start = head.start() + call.start() if call and "friend" not in flat else None
    has_no_result = not words(_NOT_A_RESULT_TYPE.sub("", flat[: declarator.start()]))
    return Function(
        declarator["name"], name_start, body_start, body_end, written_head, has_no_result
    )


def functions(code: str, position: int = 0) -> Iterator[Function]:
    """The functions in one masked declaration: itself, or its members and their members."""
    while head := syntax.HEAD.match(code, position):
        end = _find_end(code, head)
        if end is None:
            return
        flat = syntax.flatten(syntax.clean_head(head[0][:-1]))
        if head["terminator"] == "{" and syntax.find_class_head(flat):
            if "enum" not in flat:
                yield from functions(code, head.end())
        elif function := _read_function(code, head, flat, end):
            yield function
        position = end
