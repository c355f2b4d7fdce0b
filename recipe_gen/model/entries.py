"""Reads the items of a manifest's lists and switches.

An item is text, a list of items, `{ if = CONDITION, then = ITEM, else = ITEM }`, or text to be
expanded: `{ jinja = TEXT }` or `{ expand = TEXT }`. Reading flattens them into a list of entries.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from recipe_gen.errors import InputError
from recipe_gen.model import conditions
from recipe_gen.model.conditions import ALWAYS, Condition, Entry, all_of, negated

_MAX_DEPTH = 8
_DOLLAR = re.compile(
    r"""\$ (?: \$
             | (?P<bare> [A-Za-z_]\w* )
             | \{ (?P<braced> [A-Za-z_]\w* ) (?: :- (?P<default> [\w ./:=,+-]* ) )? \} )""",
    re.ASCII | re.VERBOSE,
)
# One line that has a {{, is safe in YAML with no quotes, and cannot be taken for a selector.
_JINJA_LINE = r"(?!.*( #|: |\{[%#]))(?=.*\{\{)(\w|\{\{)[ -~]*(?<![\]: ])"

Check = Callable[[str], str]  # returns the text, or raises ValueError
Expansion = Literal["jinja", "expand"]  # the key of a table that holds text to be expanded


class Jinja(NamedTuple):
    """Text for the builder to expand. Every plain `str` is data, and stays data."""

    text: str


def placeholder(expression: str) -> str:
    """{{ expression }}, without the four braces that an f-string would need on each side."""
    return "{{ " + expression + " }}"


class Reference(NamedTuple):
    """A use of an environment variable. Without a default, the variable must be set."""

    name: str
    default: str | None


class Expand(NamedTuple):
    """Text in which $NAME, ${NAME} and ${NAME:-default} stand for variables, and $$ for a $."""

    template: str
    assigned_to: str = ""  # the variable that gets this value, which it may use while unset

    def parts(self) -> Iterator[str | Reference]:
        """The literal text and the references, in order."""
        position = 0
        for match in _DOLLAR.finditer(self.template):
            yield self.template[position : match.start()]
            position = match.end()
            name, default = match["bare"] or match["braced"], match["default"]
            if not name:
                yield "$"
            elif default is None and name == self.assigned_to:
                yield Reference(name, "")
            else:
                yield Reference(name, default)
        yield self.template[position:]

    @property
    def extends_variable(self) -> bool:
        """Whether it adds to the variable that it is assigned to, as in PATH="$PATH:/a"."""
        return Reference(self.assigned_to, "") in self.parts()

    def value(self, env: Mapping[str, str]) -> str:
        """The text as a shell would expand it in this environment."""
        text = ""
        for part in self.parts():
            if isinstance(part, str):
                text += part
            elif part.default is not None:
                text += env.get(part.name) or part.default
            elif part.name in env:
                text += env[part.name]
            else:
                raise InputError(
                    f"the switch {self.assigned_to} uses ${part.name}, which is not set. Set it."
                )
        return text


def parts_of(value: str | Expand) -> list[str | Reference]:
    return [value] if isinstance(value, str) else list(value.parts())


class ItemError(ValueError):
    """An error in a nested item. `path` leads to it from the manifest's key, as in "[2].if"."""

    def __init__(self, path: str, reason: object) -> None:
        super().__init__(reason)
        self.path = path


@contextlib.contextmanager
def _errors_at(path: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ItemError(path, error) from None


def like(pattern: str, expected: str) -> Check:
    """A check that text matches a pattern. `expected` describes the pattern to the user."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"is {value[:60]!r}; expected {expected}")
        return value

    return check


_check_jinja = like(_JINJA_LINE, "one line like \"{{ compiler('rust') }}\"")


@dataclass(frozen=True)
class _Reader:
    check: Check
    expansion: Expansion | None

    def entries(self, item: object, when: Condition, path: str, depth: int) -> list[Entry]:
        if depth > _MAX_DEPTH:
            raise ItemError(path, f"is nested more than {_MAX_DEPTH} deep")
        if isinstance(item, str):
            with _errors_at(path):
                return [Entry(self.check(item), when)]
        if isinstance(item, list):
            entries = []
            for index, element in enumerate(item):
                entries += self.entries(element, when, f"{path}[{index}]", depth + 1)
            return entries
        if not isinstance(item, dict):
            raise ItemError(path, "is not text. Put it in quotes.")

        if set(item) in ({"if", "then"}, {"if", "then", "else"}):
            return self._branches(item, when, path, depth + 1)
        if set(item) == {self.expansion} and isinstance(item[self.expansion], str):
            with _errors_at(path):
                return [Entry(self._expandable(item[self.expansion]), when)]
        expected = "text, or { if = CONDITION, then = ... }"
        if self.expansion:
            expected += f", or {{ {self.expansion} = TEXT }}"
        raise ItemError(path, f"is {str(item)[:60]!r}; expected {expected}")

    def _branches(
        self, table: dict[str, object], when: Condition, path: str, depth: int
    ) -> list[Entry]:
        with _errors_at(f"{path}.if"):
            test = conditions.parse(table["if"])
        entries = self.entries(table["then"], all_of(when, test), f"{path}.then", depth)
        if "else" in table:
            otherwise = all_of(when, negated(test))
            entries += self.entries(table["else"], otherwise, f"{path}.else", depth)
        return entries

    def _expandable(self, text: str) -> Jinja | Expand:
        if self.expansion == "jinja":
            return Jinja(_check_jinja(text))
        self.check(text)
        if "$" in _DOLLAR.sub("", text):
            raise ValueError(f"is {text[:60]!r}; expected a variable after each $, or else $$")
        return Expand(text)


def read(value: object, check: Check, expansion: Expansion | None) -> list[Entry]:
    """`expansion` is the kind of expanded text that this key allows, if any."""
    return _Reader(check, expansion).entries(value, ALWAYS, path="", depth=0)
