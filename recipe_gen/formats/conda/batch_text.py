"""Users' text and conditions, as cmd reads them with delayed expansion off."""

import itertools
import re
from collections.abc import Iterator

from recipe_gen.errors import InputError
from recipe_gen.model import conditions
from recipe_gen.model.conditions import NEVER, NEVER_RELEASED, Condition, Term, all_of
from recipe_gen.model.entries import Expand

MAX_LINE = 8191  # characters
Tests = tuple[str, ...]  # each is what follows `if`, and all must hold


def checked(line: str) -> str:
    """conda-build reads a batch file in the runner's code page, so only ASCII stays as it is."""
    if odd := re.search(r"[^\t -~]", line):
        raise InputError(
            f"a batch file cannot hold the character {odd[0]!r}, in {line[:80]!r}. "
            'Give win-64 another value, with { if = "win", then = ..., else = ... }.'
        )
    if len(line) > MAX_LINE:
        raise InputError(f"{line[:60]!r}... is past cmd's limit of {MAX_LINE} characters a line.")
    return line


def _parts(value: str | Expand) -> list[str | tuple[str, str | None]]:
    return [value] if isinstance(value, str) else list(value.parts())


def _variable(name: str, default: str | None) -> str:
    return f"%{name}_or_default%" if default else f"%{name}%"


def preparations(value: str | Expand) -> Iterator[str]:
    """The lines that must come before a value is expanded."""
    for name, default in (part for part in _parts(value) if isinstance(part, tuple)):
        if default is None:
            yield f"if not defined {name} (echo {name} is not set.>&2& exit /b 1)"
        elif default:
            yield f'set "{name}_or_default={default}"'
            yield f'if defined {name} set "{name}_or_default=%{name}%"'


def assignment(name: str, value: str | Expand, is_added: bool = False) -> str:
    """`set` takes all up to the last quote, but cmd has by then taken each one to end or start."""
    text, is_quoted = f"%{name}% " * is_added, True
    for part in _parts(value):
        if isinstance(part, tuple):
            text += _variable(*part)
            continue
        for character in part:
            is_quoted ^= character == '"'
            needs_caret = character in "^&|<>()" and not is_quoted
            text += "%%" if character == "%" else "^" * needs_caret + character
    return f'set "{name}={text}"'


def argument(start: str, value: str | Expand) -> str:
    """One word for a program. A doubled quote is a quote to it, and leaves cmd within quotes."""
    parts = (p.replace("%", "%%") if isinstance(p, str) else _variable(*p) for p in _parts(value))
    text = re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", start + "".join(parts))
    return f'"{text}"'


def release_number(release: conditions.Release) -> int:
    """As %cuda_release% has it, which is 0 in the CPU variant."""
    return 100 * release[0] + release[1]


def _tests(term: Term) -> Tests:
    if not term.operator:
        return {"cpu": ("%cuda_release% equ 0",), "cuda": ("%cuda_release% neq 0",)}[term.subject]
    if term.subject not in ("cuda", "python"):
        return (f'"%{term.subject}%" == "{term.value}"',)
    low, high = term.span
    if term.subject == "python":
        variable, first, end = "%PY_VER:~2%", low[1], high[1]
    else:
        variable, first, end = "%cuda_release%", release_number(low) or 1, release_number(high)
    return (f"{variable} geq {first}", *[f"{variable} lss {end}"] * (high != NEVER_RELEASED))


def _ways(condition: Condition, holds: bool) -> list[Tests]:
    if isinstance(condition, Term):
        return [_tests(condition)] if holds else [(f"not {test}",) for test in _tests(condition)]
    if condition.word == "not":
        return _ways(condition.parts[0], not holds)
    each = [_ways(part, holds) for part in condition.parts]
    if (condition.word == "or") == holds:
        return [way for ways in each for way in ways]
    return [tuple(dict.fromkeys(itertools.chain(*ways))) for ways in itertools.product(*each)]


def guard(*given: Condition) -> tuple[list[str], str | None]:
    """Lines that settle a condition, and the start of a line that runs only if it holds.

    cmd has no `and` or `or`. Its blocks expand variables too early, and its labels go wrong in a
    file with Unix line ends, so each line carries its own test.
    """

    def settled(term: Term) -> Condition:
        return NEVER if term.subject in ("cross", "rocm", "jetson") else term

    condition = conditions.rewritten(conditions.on_system(all_of(*given), True), settled)
    starts = ["".join(f"if {test} " for test in way) for way in _ways(condition, True)]
    if len(starts) > 1:
        return ['set "holds="', *(f'{start}set "holds=1"' for start in starts)], "if defined holds "
    return [], starts[0] if starts else None
