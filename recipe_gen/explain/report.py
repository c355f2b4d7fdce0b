"""Words the first error of a log, with its cause and its cure."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import BinaryIO

from recipe_gen.explain import causes, lines, log
from recipe_gen.explain.causes import Cause
from recipe_gen.explain.lines import Rank
from recipe_gen.explain.log import Error

_SHOWN = 300  # characters of a line


def _shown(error: Error) -> list[str]:
    rest = lines.continuation(error.line, error.after)
    if error.rank is Rank.EXCEPTION:
        return [*error.before[-3:], error.line, *rest]
    if len(rest) > 3:  # CMake, which quotes the error of a tool far down in its own
        quoted = [line for line in rest[3:] if lines.rank(line) is Rank.TOOL]
        return [error.line, *rest[:3], *quoted[:1]]
    return [error.line, *(rest if error.line.endswith(":") and rest else error.after[:3])]


def _quoted(error: Error) -> Iterator[str]:
    for line in textwrap.dedent("\n".join(filter(None, _shown(error)))).splitlines():
        line = line if len(line) <= _SHOWN else f"{line[:100]} ... {line[105 - _SHOWN :]}"
        yield "  " + "".join(c if c.isprintable() else " " for c in line)


def _lines(first: Error, error: Error, known: Cause | None) -> Iterator[str]:
    if first.rank <= Rank.PLAIN and first.number < error.number:
        yield f"The first error, on line {first.number}:"
        yield from _quoted(first)
        yield f"Then, on line {error.number}:"
        yield from _quoted(dataclasses.replace(error, before=[]))
    else:
        yield f"The first error, on line {error.number}:"
        yield from _quoted(error)
    yield ""
    if not known:
        yield "recipe-gen knows no cause for this error."
        return
    for text in (f"Cause [{known.name}]: {known.cause}", f"Cure: {known.cure}"):
        yield textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)


def explained(stream: BinaryIO) -> str | None:
    errors = log.errors(stream)
    found = causes.diagnose(errors)
    return "\n".join(_lines(errors[0], *found)) if found else None
