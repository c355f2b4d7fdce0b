"""Users' text and conditions, as cmd reads them with delayed expansion off."""

import itertools
import re
from typing import NamedTuple

from recipe_gen.errors import InputError
from recipe_gen.model import conditions
from recipe_gen.model.conditions import (
    CPU,
    CROSS,
    CUDA,
    JETSON,
    NEVER,
    NO_UPPER_BOUND,
    ROCM,
    Condition,
    Term,
)
from recipe_gen.model.entries import Expand, Reference, parts_of
from recipe_gen.model.toolkits import Release

_MAX_LINE_LENGTH = 8191
_SPECIAL_OUTSIDE_QUOTES = "^&|<>()"

Tests = tuple[str, ...]  # each is what follows an `if`, and all must hold


def check_line(line: str) -> None:
    """conda-build reads a batch file in the runner's code page, so only ASCII stays as it is."""
    unsafe = re.search(r"[^\t -~]", line)
    if unsafe:
        raise InputError(
            f"a batch file cannot hold the character {unsafe[0]!r}, in {line[:80]!r}. "
            'Give win-64 another value, with { if = "win", then = ..., else = ... }.'
        )
    if len(line) > _MAX_LINE_LENGTH:
        raise InputError(
            f"{line[:60]!r}... is past cmd's limit of {_MAX_LINE_LENGTH} characters a line."
        )


def fail_if(test: str, message: str) -> str:
    return f"if {test} (echo {message}>&2& exit /b 1)"


def preparations(value: str | Expand) -> list[str]:
    """The lines that must come before a value is expanded.

    cmd has no ${NAME:-default}, so that goes through a variable called NAME_or_default.
    """
    lines = []
    for part in parts_of(value):
        if isinstance(part, str):
            continue
        name, default = part
        if default is None:
            lines.append(fail_if(f"not defined {name}", f"{name} is not set."))
        elif default:
            lines.append(f'set "{name}_or_default={default}"')
            lines.append(f'if defined {name} set "{name}_or_default=%{name}%"')
    return lines


def _expansion(reference: Reference) -> str:
    if reference.default:
        return f"%{reference.name}_or_default%"
    return f"%{reference.name}%"


def _assigned_text(value: str | Expand) -> str:
    """A value, escaped for `set "NAME=VALUE"`.

    `set` takes everything up to the last quote. But cmd reads the line first, and to it each quote
    in the value ends or starts a quoted stretch. Outside those, special characters need a caret.
    """
    text = ""
    is_quoted = True
    for part in parts_of(value):
        if isinstance(part, Reference):
            text += _expansion(part)
            continue
        for character in part:
            if character == '"':
                is_quoted = not is_quoted
            elif character == "%":
                text += "%"
            elif character in _SPECIAL_OUTSIDE_QUOTES and not is_quoted:
                text += "^"
            text += character
    return text


def assign(name: str, value: str | Expand) -> list[str]:
    return [*preparations(value), f'set "{name}={_assigned_text(value)}"']


def append(name: str, value: str | Expand) -> list[str]:
    """Adds the value to a variable, after a space."""
    return [*preparations(value), f'set "{name}=%{name}% {_assigned_text(value)}"']


def argument(value: str | Expand, prefix: str = "") -> str:
    """One quoted argument for a program. It needs the value's `preparations`."""
    text = prefix
    for part in parts_of(value):
        text += part.replace("%", "%%") if isinstance(part, str) else _expansion(part)
    # A doubled quote is one quote to the program, and leaves cmd within quotes. Backslashes are
    # doubled before any quote, including the closing one.
    text = re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", text)
    return f'"{text}"'


def release_number(release: Release) -> int:
    """1209 for CUDA 12.9, as in %cuda_release%. That variable is 0 in the CPU variant."""
    major, minor = release
    return 100 * major + minor


def _term_tests(term: Term) -> Tests:
    if term == CPU:
        return ("%cuda_release% equ 0",)
    if term == CUDA:
        return ("%cuda_release% neq 0",)
    if term.compares_variant_key:
        return (f'"%{term.subject}%" == "{term.value}"',)

    span = term.span
    if term.subject == "python":
        variable, first, end = "%PY_VER:~2%", span.first[1], span.end[1]  # the minor alone
    else:
        variable, end = "%cuda_release%", release_number(span.end)
        first = max(release_number(span.first), 1)  # which leaves out the CPU variant
    if span.end == NO_UPPER_BOUND:
        return (f"{variable} geq {first}",)
    return (f"{variable} geq {first}", f"{variable} lss {end}")


def _alternatives(condition: Condition, is_negated: bool = False) -> list[Tests]:
    """The disjunctive normal form: the condition holds if all tests of any alternative do."""
    if isinstance(condition, Term):
        tests = _term_tests(condition)
        return [(f"not {test}",) for test in tests] if is_negated else [tests]
    if condition.operator == "not":
        return _alternatives(condition.parts[0], not is_negated)

    by_part = [_alternatives(part, is_negated) for part in condition.parts]
    any_part_suffices = condition.operator == ("and" if is_negated else "or")
    if any_part_suffices:
        return list(itertools.chain(*by_part))
    alternatives = []
    for one_from_each_part in itertools.product(*by_part):
        alternatives.append(tuple(dict.fromkeys(itertools.chain(*one_from_each_part))))
    return alternatives


class Guard(NamedTuple):
    """Makes lines run only if a condition holds."""

    setup: list[str]  # lines that evaluate the condition
    prefix: str  # for each guarded line; empty if the condition always holds

    def around(self, lines: list[str]) -> list[str]:
        return [*self.setup, *(self.prefix + line for line in lines)]


def _chained_ifs(tests: Tests) -> str:
    return "".join(f"if {test} " for test in tests)


def guard(condition: Condition) -> Guard | None:
    """None if the condition never holds on Windows.

    cmd has no `and` or `or`. Its blocks expand variables too early, and its labels go wrong in a
    file with Unix line ends, so each line carries its own test.
    """
    condition = conditions.rewritten(
        conditions.assuming_windows(condition),
        lambda term: NEVER if term in (CROSS, ROCM, JETSON) else term,
    )
    prefixes = [_chained_ifs(tests) for tests in _alternatives(condition)]
    if not prefixes:
        return None
    if len(prefixes) == 1:
        return Guard([], prefixes[0])
    setup = ['set "holds="', *(f'{prefix}set "holds=1"' for prefix in prefixes)]
    return Guard(setup, "if defined holds ")


def guarded(condition: Condition, lines: list[str]) -> list[str]:
    """The lines, so that they run only if the condition holds."""
    line_guard = guard(condition)
    return line_guard.around(lines) if line_guard else []
