"""Simplifies preprocessed C++ until regular expressions can read it.

A declaration's "head" is all before its first brace or semicolon. It is simplified in stages:

    as written     template <class T> [[nodiscard]] Box<T> make(T x = T{})
    `clean_head`   template <class T>   Box<T> make(T x = T{})
    `flatten`      template @   Box@ make()
"""

from __future__ import annotations

import re

OPERATOR = "operator"  # the name of every operator function
_MAX_NESTING = 48


def _group_pattern() -> str:
    """Matches round or curly brackets with all that is in them. `re` has no recursion."""
    pattern = r"[({][^(){}]*[)}]"
    for _ in range(_MAX_NESTING):
        pattern = rf"[({{][^(){{}}]*(?:{pattern}[^(){{}}]*)*[)}}]"
    return pattern


_GROUP = _group_pattern()
_PARENS = rf"(?=\(){_GROUP}"
GROUP = re.compile(_GROUP)

# These read masked code.
HEAD = re.compile(rf"[^(){{}};]*(?:{_PARENS}[^(){{}};]*)*(?P<terminator>[{{;])")
CALL = re.compile(rf"\b(?P<name>\w+)\s*(?P<parens>{_PARENS})")
_ATTRIBUTE = rf"\b(?:__attribute__|__attribute|alignas|__asm__|__asm|asm)\s*{_PARENS}|\[\[[^]]*\]\]"
ATTRIBUTES = re.compile(rf"{_ATTRIBUTE}|\b__extension__\b|\bexplicit\s*{_PARENS}")
_TYPE_OF = re.compile(rf"\b(?:decltype|__decltype|__typeof__|__typeof|typeof|sizeof)\s*{_PARENS}")
_MAY_NEED_CLEANING = re.compile(r"__|\[\[|asm|alignas|explicit|decltype|typeof|sizeof")
_OPERATOR_NAME = re.compile(r'\boperator\b\s*(?:""\s*(?P<literal_suffix>\w+)|\(\s*\)|[^(;]*)')
_REQUIRES_EXPRESSION = re.compile(
    rf"(requires|&&|\|\|)\s*requires\s*(?:{_PARENS}\s*)?(?=\{{){_GROUP}"
)

# These read a flattened head.
_CLASS_HEAD = re.compile(
    r"\b(?:class|struct|union|enum(?:\s+class|\s+struct)?)\b\s*"
    r"(?P<qualifiers>(?:\w+\s*@?\s*::\s*)*)(?P<name>\w*)\s*(?P<template_arguments>@?)"
    r"\s*(?:final\s*)?(?::(?!:)[^{]*)?$"
)
DECLARATOR = re.compile(
    r"\b(?P<qualifiers>(?:\w+\s*@?\s*::\s*)*)~?\s*\b(?P<name>\w+)\s*(?P<template_arguments>@?)"
    r"\s*(?P<next>[(=[,]|$)"
)
_CONSTRAINT = r"\s*(?:\(\)|(?:::)?\w+(?:\s*@)?(?:\s*::\s*\w+(?:\s*@)?)*)"
_REQUIRES_CLAUSE = re.compile(rf"\brequires\b{_CONSTRAINT}(?:\s*(?:&&|\|\|){_CONSTRAINT})*\s*")
_NOT_ANGLE_BRACKETS = re.compile("->|<=|<<| >= ")
_INNERMOST_ANGLES = re.compile(r"<[^<>]*>")

_DIRECTIVE_OR_LITERAL = re.compile(
    r"\n#.*"
    r'|"(?<=R")([^\s()\\]{0,16})\([\s\S]*?\)\1"'  # a raw string
    r'|"(?:\\.|[^"\\\n])*"'
    r"|'(?:(?<!\w')|(?<=\W[LuU]')|(?<=\Wu8'))(?:\\.|[^'\\\n])+'"  # but not the quote in 1'000
)

words = re.compile(r"[A-Za-z_]\w*", re.ASCII).findall


def _blank(match: re.Match[str]) -> str:
    text = match[0]
    return '""'.rjust(len(text)) if text[0] == '"' else " " * len(text)


def mask(text: str) -> str:
    """Blanks literals and directives, whose brackets would mislead. The length stays the same."""
    return _DIRECTIVE_OR_LITERAL.sub(_blank, text)


def mask_requires_expressions(code: str) -> str:
    """Their braces would pass for a body. The length stays the same."""
    if "requires" not in code:
        return code
    return _REQUIRES_EXPRESSION.sub(lambda match: f"{match[1]} true".ljust(len(match[0])), code)


def clean_head(head: str) -> str:
    """Removes the brackets that are no list of parameters, and the symbols of operators."""
    if _MAY_NEED_CLEANING.search(head):
        head = _TYPE_OF.sub("auto ", ATTRIBUTES.sub(" ", head))
    if OPERATOR in head:
        head = _OPERATOR_NAME.sub(lambda match: match["literal_suffix"] or OPERATOR, head)
    return head.strip()


def flatten(head: str) -> str:
    """Puts () for each group in brackets, and @ for each list of template arguments."""
    flat = _NOT_ANGLE_BRACKETS.sub(" ", GROUP.sub("()", head))
    while "<" in flat:
        flat, count = _INNERMOST_ANGLES.subn("@", flat)
        if count == 0:
            break
    return _REQUIRES_CLAUSE.sub("", flat) if "requires" in flat else flat


def find_class_head(flat: str) -> re.Match[str] | None:
    """Matches if a flattened head is that of a class, union or enum."""
    return _CLASS_HEAD.search(flat.partition("=")[0].rstrip())


def find_call(name: str, head: str) -> re.Match[str] | None:
    """The first `name(...)` in a head."""
    for call in CALL.finditer(head):
        if call["name"] == name:
            return call
    return None
