"""Writes the kept declarations as a preprocessed file, each at its original file and line."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from ..origins import PROJECT, TRIMMED
from . import kinds
from .classify import Names
from .declarations import LINE_MARKER, Declaration
from .usage import Body

# In place of a body that nothing uses. If the compiler emits it after all, the assembler stops.
_STUB_BODY = r"""{ __asm__(".error \"left out '%s'\""); __builtin_unreachable(); }"""
_LINE_BREAK_OR_MARKER = re.compile(r"\n(?:# \d.*)?")
# The markers that name the source file and its folder.
_FIRST_MARKERS = re.compile(r'# \d+ "[^\n]*"(?:\n# \d+ "[^\n]*//")?')
_SYSTEM_HEADER_FLAG = " 3"


def _line_marker(declaration: Declaration) -> str:
    """The marker for the line where a declaration starts."""
    region, start = declaration.region, declaration.start
    marker = LINE_MARKER.search(region, max(region.rfind("\n# ", 0, start), 0))
    if not marker:
        return "\n"
    line = int(marker["line"]) + region.count("\n", marker.end(), start) - 1
    return f'\n# {max(line, 1)} "{marker["file"]}"{marker["flags"]}\n'


def _with_stubs(text: str, unused_bodies: Sequence[Body]) -> Iterator[str]:
    position = 0
    for body in sorted(unused_bodies, key=lambda body: body.start):
        yield text[position : body.start]
        yield _STUB_BODY % body.name
        # So that later lines keep their numbers.
        yield from _LINE_BREAK_OR_MARKER.findall(text[body.start : body.end])
        position = body.end
    yield text[position:]


def _is_warning_pragma(pragma: Declaration) -> bool:
    return bool(re.search("diag|warning", pragma.text))


def _kept_text(
    declarations: Sequence[Declaration], kept: Mapping[int, list[Body]]
) -> Iterator[str]:
    """A block is written only if something in it is, or if it is a namespace's first."""
    unwritten_blocks: list[Declaration] = []  # the innermost of the blocks that are open
    declared_namespaces: set[Names] = set()
    for position, declaration in enumerate(declarations):
        kind = declaration.kind
        if kind == kinds.CLOSE:
            if unwritten_blocks:
                unwritten_blocks.pop()
            else:
                yield "\n}"
            continue
        if kind == kinds.OPEN:
            unwritten_blocks.append(declaration)
            namespace = declaration.scope + declaration.names
            is_wanted = bool(declaration.names) and namespace not in declared_namespaces
            declared_namespaces.add(namespace)
        elif kind == kinds.PRAGMA:
            is_wanted = not (declaration.is_optional and _is_warning_pragma(declaration))
        else:
            is_wanted = position in kept or kind == kinds.USING_NAMESPACE
        if not is_wanted:
            continue
        for block in unwritten_blocks:
            yield _line_marker(block) + block.text
        unwritten_blocks.clear()
        if kind != kinds.OPEN:
            yield _line_marker(declaration)
            yield from _with_stubs(declaration.text, kept.get(position, []))


def _simplify_markers(text: str, file_origins: Mapping[str, int]) -> str:
    """Drops the nesting of files, and makes each trimmed header a system header.

    What is left out would otherwise make for warnings.
    """

    def simplify(marker: re.Match[str]) -> str:
        flags = marker["flags"]
        if not flags and file_origins.get(marker["file"].strip('"'), PROJECT) in TRIMMED:
            flags = _SYSTEM_HEADER_FLAG
        return f'\n# {marker["line"]} "{marker["file"]}"{flags}'

    return LINE_MARKER.sub(simplify, text)


def write(
    original: str,
    declarations: Sequence[Declaration],
    kept: Mapping[int, list[Body]],
    file_origins: Mapping[str, int],
) -> str:
    """`kept` has the positions of the declarations that stay, each with its unused bodies."""
    first_markers = _FIRST_MARKERS.match(original)
    text = _simplify_markers("".join(_kept_text(declarations, kept)), file_origins)
    return (first_markers[0] if first_markers else "") + text + "\n"
