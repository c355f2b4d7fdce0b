"""Cuts preprocessed C++ into what stands at namespace scope, and says what each piece declares.

This is no parser of C++. What it cannot classify is ALWAYS, which is never left out.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple, Tuple  # noqa: UP035

OPEN, CLOSE = "{", "}"  # of a namespace or of extern "C"; the names are the namespaces
PRAGMA = "#"
DIRECTIVE = "using namespace"  # or an alias. The names are the alias and what it nominates.
ALWAYS = "always"
VARIABLE = "variable"  # whose definition may run code or export a symbol
CLASS, FORWARD, ALIAS, NAMED = "class", "forward", "alias", "named"
FUNCTION, PROTOTYPE = "function", "prototype"
SPECIAL = "special"  # a specialization or a deduction guide of the template that it names
OPERATOR = "operator"  # as a function's name

Names = Tuple[str, ...]  # noqa: UP006
# Its kind, its names, the classes of its parameters or of its target, and its qualifiers.
Meaning = Tuple[str, Names, Names, Names]  # noqa: UP006
Piece = Tuple[int, int, str, Names, Names, Names]  # noqa: UP006  (start and end come first)


class Function(NamedTuple):
    name: str
    name_start: int  # or -1
    body_start: int
    body_end: int  # the same, if it has none
    head: str
    is_special: bool  # a constructor or a destructor


_OPAQUE = re.compile(
    r"""\n#.*|"(?<=R")([^\s()\\]{0,16})\([\s\S]*?\)\1"|"(?:\\.|[^"\\\n])*"|"""
    r"""'(?:(?<!\w')|(?<=\W[LuU]')|(?<=\Wu8'))(?:\\.|[^'\\\n])+'"""
)
_GROUP = r"[({][^(){}]*[)}]"
for _ in range(48):  # brackets within brackets
    _GROUP = rf"[({{][^(){{}}]*(?:{_GROUP}[^(){{}}]*)*[)}}]"
_PARENS, _BRACES = rf"(?=\(){_GROUP}", re.compile(_GROUP)
_UP_TO_BODY = re.compile(rf"[^(){{}};]*(?:{_PARENS}[^(){{}};]*)*([{{;])")
_ATTRIBUTE = rf"\b(?:__attribute__|__attribute|alignas|__asm__|__asm|asm)\s*{_PARENS}|\[\[[^]]*\]\]"
_NOISE = re.compile(rf"{_ATTRIBUTE}|\b__extension__\b|\bexplicit\s*{_PARENS}")
_NO_CALL = re.compile(rf"\b(?:decltype|__decltype|__typeof__|__typeof|typeof|sizeof)\s*{_PARENS}")
_HAS_NOISE = re.compile(r"__|\[\[|asm|alignas|explicit|decltype|typeof|sizeof")
_PREFIX = re.compile(
    r'^(?:extern\s*""\s*)?(?:template\s*@\s*)+|^extern\s*""\s*|(?<=^extern) template\b'
)
_NO_RESULT = re.compile(r"\b(?:public|private|protected|template|inline|explicit|virtual)\b")
_REQUIREMENTS = re.compile(rf"(requires|&&|\|\|)\s*requires\s*(?:{_PARENS}\s*)?(?=\{{){_GROUP}")
_TERM = r"\s*(?:\(\)|(?:::)?\w+(?:\s*@)?(?:\s*::\s*\w+(?:\s*@)?)*)"
_CLAUSE = re.compile(rf"\brequires\b{_TERM}(?:\s*(?:&&|\|\|){_TERM})*\s*")
_OPENING = re.compile(r'\s*(?:extern\s*""\s*|(inline\s+)?namespace\b([\w\s:]*))')
_OPERATOR = re.compile(r'\boperator\b\s*(?:""\s*(\w+)|\(\s*\)|[^(;]*)')
_ANGLES = re.compile(r"<[^<>]*>")
_GOES_ON = re.compile(r"\s*(?:[,{;.(&|>=]|catch\b)")
_START = re.compile(r"\S")
_LOOSE_PRAGMA = re.compile(r"\n#(?! *\d|pragma (?:omp|\w*(?:exec_check|hd_warning))).*")
_ANY_PRAGMA = re.compile(r"\n#(?! *\d).*")
_TYPE = re.compile(
    r"\b(?:class|struct|union|enum(?:\s+class|\s+struct)?)\b\s*((?:\w+\s*@?\s*::\s*)*)(\w*)\s*(@?)"
    r"\s*(?:final\s*)?(?::(?!:)[^{]*)?$"
)
_DECLARATOR = re.compile(r"\b((?:\w+\s*@?\s*::\s*)*)~?\s*\b(\w+)\s*(@?)\s*([(=[,]|$)")
_CALL = re.compile(rf"\b(\w+)\s*({_PARENS})")
_SPECIAL = re.compile(r"\b(\w+)\s*<(?=([\w\s:,<>&*.]*?)>\s*(?:$|[(=]|(?<=\s):\s|final))")
_TYPED = re.compile(  # what only a list of parameters has
    r"^[\w\s:<>,]*(?:[\w>]\s+\w|\w\s*[*&]+\s*(?:[,)]|$))"
    r"|^(?:[^(<]*,)?\s*(?:(?:const|void|struct)\b|\.\.\.)"
)
_PARAMETER = re.compile(
    r"\s*(?:const\s+)?(?:\w*::)*?((?:\w+::)?\w+)\s*@?(?:\s*const\b)?[\s&]*\w*\s*"
)
_RUN_ANYWAY = re.compile(r"\(\([^)]*\b_*(?:constructor|destructor|used|section)_*\b")
_DEVICE = re.compile(r"__attribute__\s*\(\(\s*(?:device|constant|managed)\s*\)\)")
words = re.compile(r"[A-Za-z_]\w*", re.ASCII).findall


def masked(text: str) -> str:
    """Of the same length, with literals and directives blanked."""

    def blank(match: re.Match[str]) -> str:
        size = len(match[0])
        return '""'.rjust(size) if match[0][0] == '"' else " " * size

    return _OPAQUE.sub(blank, text)


def _plain(head: str) -> str:
    """Without what has brackets and is no list of parameters."""
    if _HAS_NOISE.search(head):
        head = _NO_CALL.sub("auto ", _NOISE.sub(" ", head))
    if OPERATOR in head:
        head = _OPERATOR.sub(lambda match: match[1] or OPERATOR, head)
    return head.strip()


def flattened(head: str) -> str:
    """With () for each group in brackets and @ for each list of template arguments."""
    flat, count = re.sub("->|<=|<<| >= ", " ", _BRACES.sub("()", head)), 1
    while count and "<" in flat:
        flat, count = _ANGLES.subn("@", flat)
    return _CLAUSE.sub("", flat) if "requires" in flat else flat


def without_requirements(code: str) -> str:
    """Of the same length. The braces of a requires-expression would pass for a body."""
    if "requires" not in code:
        return code
    return _REQUIREMENTS.sub(lambda match: f"{match[1]} true".ljust(len(match[0])), code)


def _classes(arguments: str, head: str) -> Names:
    """The types in a list that are plainly a class's name, and no template parameter."""
    found = (_PARAMETER.fullmatch(argument) for argument in flattened(arguments).split(","))
    parameters = re.findall(r"\b(?:class|typename)[\s.]+(\w+)\s*[,>=]", head) if "<" in head else []
    return tuple(match[1] for match in found if match and match[1] not in parameters)


def _special(name: str, head: str, owners: Names) -> Meaning:
    arguments = (match[2] for match in _SPECIAL.finditer(head) if match[1] == name)
    return SPECIAL, (name,), _classes(next(arguments, ""), head), owners


def _typedef(head: str, flat: str, body: str) -> Meaning:
    if pointer := re.search(r"\(\s*(?:\w+\s*::\s*)*[*&]?\s*(\w+)\s*\)\s*[(\[]", head):
        return NAMED, (pointer[1],), (), ()
    names = re.findall(r"(\w+)\s*(?:[,;\[(]|$)", flat + flattened(_NOISE.sub(" ", body)))
    if body:  # with a tag, or enumerators
        inner = re.findall(r"(\w+)\s*[{,=}]", body) if "enum" in flat + body else []
        return NAMED, (*names, *inner, *re.findall(r"(\w+)\s*\{", body)), (), ()
    return ALIAS, tuple(names), _classes(re.sub(r"\b(typedef|struct|union)\b", "", flat), head), ()


def _type(found: re.Match[str], head: str, flat: str, body: str) -> Meaning:
    owners, name = tuple(words(found[1])), found[2]
    if found[3]:
        return _special(name, head, owners)
    if body and words(_NOISE.sub("", _BRACES.sub("", body, 1))):
        return ALWAYS, (name,), (), ()  # it defines a variable too
    is_open = re.search(r"\benum\b(?!\s+(?:class|struct)\b)", flat) or not name
    values = re.findall(r"[{,]\s*(\w+)", body) if is_open else []
    return CLASS if body else FORWARD, (name, *values), (), owners


def _object(found: re.Match[str], head: str, flat: str, body: str, is_template: bool) -> Meaning:
    """A function or a variable."""
    owners, name, before = tuple(words(found[1])), found[2], flat[: found.start()]
    if found[3] or (is_template and re.search(r"template\s*<\s*>", head)):
        return _special(name, head, owners)
    is_inert = is_template or re.search(r"\b(?:constexpr|extern|concept)\b", before)
    if found[4] != "(":
        names = (name, *re.findall(r",[\s*&]*(\w+)", flat))
        return NAMED if is_inert else VARIABLE, names, (), owners
    inside = next((call[2][1:-1] for call in _CALL.finditer(head) if call[1] == name), "0")
    if pointer := re.match(r"\s*[*&]\s*(\w+)", inside):  # as in: int (*name)(int)
        return NAMED if is_inert or "inline" in before else ALWAYS, (pointer[1],), (), ()
    is_local = owners or is_template or re.search(r"inline|static|constexpr", before)
    if re.match(r'\s*(?:["\d]|\w+\s*::\s*\*)', inside) or (body and not is_local):
        return ALWAYS, (name,), (), owners  # a variable with arguments, or an exported function
    is_stored = re.search(r"\b(?:static|inline|thread_local)\b|^const\b[^*&]*$", before)
    if is_stored and not (body or is_template) and inside.strip() and not _TYPED.search(inside):
        return VARIABLE, (name,), (), owners  # as in: static Registrar entry(name);
    if not (owners or before.strip()):
        return SPECIAL, (name,), (), ()
    return FUNCTION if body else PROTOTYPE, (name,), _classes(inside, head), owners


def _meaning(written: str, body: str) -> Meaning:
    """`written` is all before the first brace, and `body` the rest."""
    head = _plain(written)
    flat, templates = _PREFIX.subn("", flattened(head))
    first = words(flat[:20])[:1]
    if first in (["static_assert"], ["_Static_assert"]) or not flat:
        return NAMED, (), (), ()
    if first in (["using"], ["namespace"]):
        if match := re.match(r"using\s+namespace\b|namespace\s+(\w+)\s*=", flat):
            return DIRECTIVE, (match[1] or "", *words(flat[match.end() :])), (), ()
        if match := re.match(r"using\s+(\w+)\s*=", flat):
            return ALIAS, (match[1],), _classes(flat[match.end() :], head), ()
        names = tuple(words(part)[-1] for part in flat.split(","))
        return (
            ALWAYS if "enum" in words(flat) else PROTOTYPE if OPERATOR in names else NAMED,
            names,
            (),
            (),
        )
    if "<" in flat.partition("=")[0] or first == ["template"] or " requires " in flat:
        return ALWAYS, (), (), ()
    if "typedef" in flat and "typedef" in words(flat):
        return _typedef(head, flat, body)
    if found := _TYPE.search(flat.partition("=")[0].rstrip()):
        return _type(found, head, flat, body)
    if found := _DECLARATOR.search(flat):
        is_template = bool(templates) and "template" in head
        meaning = _object(found, head, flat, body, is_template)
        is_on_gpu = found[4] != "(" and not is_template and _DEVICE.search(written)
        is_run = "__attribute" in written and _RUN_ANYWAY.search(written)
        return (ALWAYS, *meaning[1:]) if is_on_gpu or is_run else meaning
    return ALWAYS, (), (), ()


def _has_tail(head: str) -> bool:
    """Whether something goes on to a semicolon after its braces, as a function does not."""
    flat = flattened(_plain(head))
    return "(" not in flat or ("=" in flat and "<" not in flat)


def _end(code: str, position: int, head: str) -> int | None:
    """Of a declaration whose first brace is at `position`."""
    has_tail = _has_tail(head)
    while body := _BRACES.match(code, position):
        if not (has_tail or _GOES_ON.match(code, body.end())):
            return body.end()
        if not (rest := _UP_TO_BODY.match(code, body.end())):
            break
        if rest[1] == ";":
            return rest.end()
        position = rest.end() - 1
    return None


def functions(code: str, position: int = 0) -> Iterator[Function]:
    """Those in a masked declaration: itself, or its members and theirs."""
    while match := _UP_TO_BODY.match(code, position):
        start, brace = position, match.end() - 1
        written = code[start:brace]
        if (position := match.end() if match[1] == ";" else _end(code, brace, written) or 0) == 0:
            return
        flat = flattened(_plain(written))
        if match[1] == OPEN and _TYPE.search(flat.partition("=")[0].rstrip()):
            yield from functions(code, brace + 1) if "enum" not in flat else ()
        elif "(" in flat and (found := _DECLARATOR.search(flat)) and found[4] == "(":
            name = next((call for call in _CALL.finditer(written) if call[1] == found[2]), None)
            if "typedef" in flat or (name and re.match(r"\(\s*(?:[*&]|[\w:]+::\*)", name[2])):
                continue  # what stands before the brackets is a type
            body = (position, position)
            if match[1] == OPEN and "try" not in words(flat[found.end() :]):
                *_, last = _BRACES.finditer(code, brace, position)
                body = last.span() if last[0][0] == OPEN else body
            result = _NO_RESULT.sub("", flat[: found.start()])
            where = start + name.start() if name and "friend" not in flat else -1
            yield Function(found[2], where, *body, written, is_special=not words(result))


def pieces(text: str, is_kept_whole: bool) -> list[Piece] | None:
    """None if the text ends within a declaration.

    A pragma that is about the next declaration is part of that, unless all the text will be kept.
    """
    pragmas = _ANY_PRAGMA if is_kept_whole else _LOOSE_PRAGMA
    code, position = without_requirements(masked(text)), 0
    found: list[Piece] = []
    while True:
        visible = _START.search(code, position)
        start = visible.start() if visible else len(code)
        for pragma in pragmas.finditer(text, position, start):
            found.append((pragma.start() + 1, pragma.end(), PRAGMA, (), (), ()))
            position = pragma.end()
        if not visible:
            return found
        bound = text.find("\n#pragma", position, start)  # to the declaration after it
        first = bound + 1 if bound >= 0 else start
        if visible[0] == CLOSE:
            found.append((start, position := start + 1, CLOSE, (), (), ()))
            continue
        if not (match := _UP_TO_BODY.match(code, start)):
            return None
        head, end = code[start : match.end() - 1], match.end()
        is_scope = match[1] == OPEN and ("namespace" in head or head.startswith("extern"))
        if is_scope and (opening := _OPENING.fullmatch(_NOISE.sub(" ", head))):
            names = tuple(words(opening[2] or ""))
            found.append(
                (start, position := end, OPEN, names, names[-1:] if opening[1] else (), ())
            )
            continue
        if match[1] == OPEN:
            if (after_body := _end(code, end - 1, head)) is None:
                return None
            end = after_body
        body = code[match.end() - 1 : end] if match[1] == OPEN else ""
        found.append((first, position := end, *_meaning(head, body)))
