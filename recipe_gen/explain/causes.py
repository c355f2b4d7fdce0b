"""Matches an error against the causes in known/*.toml.

The first that matches is given, in the order of the files' names, so a narrow cause stands before
a wide one. A cause has a `cause`, a `cure`, and patterns, of which one must match:

    error         occurs in the error's message, whose white space is single spaces
    error_near    a pair: one occurs in the message, and the other in the lines around it
    missing.KIND  is the whole name of what the message says is missing; see missing.py
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources

import tomli

from recipe_gen.explain import lines, missing
from recipe_gen.explain.lines import Rank
from recipe_gen.explain.log import Error

_NEAR = 6  # lines after the error
_compiled = functools.cache(re.compile)  # there are more patterns than re's own cache holds


@dataclass(frozen=True)
class Cause:
    name: str
    cause: str
    cure: str
    error: Sequence[str] = ()
    error_near: Sequence[Sequence[str]] = ()
    missing: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def matches(self, message: str, names: Mapping[str, str], around: str) -> bool:
        return (
            any(_compiled(pattern).search(message) for pattern in self.error)
            or any(
                _compiled(pattern).search(message) and _compiled(near).search(around)
                for pattern, near in self.error_near
            )
            or any(
                _compiled(pattern).fullmatch(name)
                for kind, name in names.items()
                for pattern in self.missing.get(kind, ())
            )
        )


@functools.cache
def known() -> Sequence[Cause]:
    files = sorted(resources.files(__package__).joinpath("known").iterdir(), key=lambda f: f.name)
    tables = [tomli.loads(file.read_text("utf-8")) for file in files if file.name.endswith(".toml")]
    return [Cause(name, **row) for table in tables for name, row in table.items()]


def find(error: Error) -> Cause | None:
    around = "".join([*error.before, error.line, *error.after[:_NEAR]])
    parts = [error.line]
    if error.rank is not Rank.UNMARKED:  # which would take the cause of an error under it
        parts += lines.continuation(error.line, error.after)
    # Python and CMake break a message between words, and rattler-build in the middle of one.
    texts = {" ".join(joint.join(parts).split()) for joint in (" ", "")}
    readings = [(text, missing.names(text), around) for text in texts]
    return next((cause for cause in known() if any(cause.matches(*r) for r in readings)), None)


def diagnose(errors: Sequence[Error]) -> tuple[Error, Cause | None] | None:
    """The error to show, and its cause, from errors in the order of their rank."""
    if not errors:
        return None
    first = errors[0]
    if first.rank is Rank.TOOL:  # what follows it is its consequence, or another fault
        errors = [first]
    elif first.rank is Rank.EXCEPTION:  # its long message, or the one raised from it, may say more
        errors = [e for e in errors if 0 <= e.number - first.number <= len(first.after)]
    elif first.rank < Rank.VAGUE:  # a build failed, and a warning about loading is not why
        errors = [e for e in errors if e.rank is not Rank.NOTICE]
    elif first.rank > Rank.VAGUE:  # nothing says that anything failed
        errors = [e for e in errors if e.rank is not Rank.HINT]
    for error in errors:
        if cause := find(error):
            return error, cause
    return (first, None) if first.rank <= Rank.VAGUE else None
