"""Users' text and conditions, as lines of a bash script."""

import itertools
import re
from collections.abc import Iterable

from recipe_gen.files.output import NOTICE
from recipe_gen.formats.selectors import BASH
from recipe_gen.model import conditions
from recipe_gen.model.conditions import NEVER, Entry
from recipe_gen.model.entries import Expand, parts_of

HEADER = ("#!/usr/bin/env bash", f"# {NOTICE}", "set -euo pipefail")


def escaped(value: str | Expand) -> str:
    """For use between double quotes. Only the variables of an `Expand` are left for bash."""
    text = ""
    for part in parts_of(value):
        if isinstance(part, str):
            text += re.sub(r'([\\"$`])', r"\\\1", part)
        elif part.default is None:
            text += f"${{{part.name}}}"
        else:
            text += f"${{{part.name}:-{part.default}}}"
    return text


def export(name: str, value: str | Expand) -> str:
    return f'export {name}="{escaped(value)}"'


def append(name: str, value: str | Expand) -> str:
    """Exports a variable with the value added after a space."""
    return f'export {name}="${{{name}:-}} {escaped(value)}"'


def indented(lines: Iterable[str], width: int = 2) -> list[str]:
    """Leaves a step of several lines alone, as it may hold a here-document or a string."""
    return [line if "\n" in line else " " * width + line for line in lines]


def if_block(test: str, lines: Iterable[str]) -> list[str]:
    return [f"if [[ {test} ]]; then", *indented(lines), "fi"]


def fail(*message_lines: str) -> list[str]:
    """Prints a message, in which bash expands variables, and ends the script."""
    return [*(f'echo "{line}" >&2' for line in message_lines), "exit 1"]


def guarded(commands: Iterable[Entry]) -> list[str]:
    """Puts each run of commands with the same condition into one `if`.

    Commands for Windows are left out, as bash could not even parse them.
    """
    on_unix = [Entry(entry.value, conditions.assuming_unix(entry.when)) for entry in commands]
    possible = [entry for entry in on_unix if entry.when != NEVER]
    lines: list[str] = []
    for when, group in itertools.groupby(possible, key=lambda entry: entry.when):
        block = [entry.value.rstrip("\n") for entry in group]
        test = BASH.spell(when)
        lines += if_block(test, block) if test else block
    return lines
