"""The condition that an entry holds under. Each format spells it for its own builder."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_LENGTH = 200
Release = tuple[int, int]
Span = tuple[Release, Release]  # from the first up to, and not including, the second
NEVER_RELEASED = (1000, 0)


class Term(NamedTuple):
    """A word such as `linux`, or a comparison such as `python < 3.10` or `blas_impl == "mkl"`."""

    subject: str
    operator: str = ""
    value: str = ""

    @property
    def span(self) -> Span:
        """The releases for which a comparison of versions holds."""
        major, _, minor = self.value.partition(".")
        first = (int(major), int(minor or 0))
        after = (first[0], first[1] + 1) if minor else (first[0] + 1, 0)
        return {
            "==": (first, after),
            ">=": (first, NEVER_RELEASED),
            ">": (after, NEVER_RELEASED),
            "<": ((0, 0), first),
            "<=": ((0, 0), after),
        }[self.operator]


class Join(NamedTuple):
    word: str  # and, or, not
    parts: tuple["Condition", ...]


Condition = Term | Join
ALWAYS, NEVER = Join("and", ()), Join("or", ())
_OF_PLATFORMS = ("linux", "osx", "win", "unix", "x86_64", "aarch64", "arm64")
WORDS = ("cpu", "cuda", "rocm", *_OF_PLATFORMS, "cross", "jetson")
WIN, UNIX = Term("win"), Term("unix")
CPU, CUDA, LINUX, OSX, CROSS, JETSON = map(Term, ("cpu", "cuda", "linux", "osx", "cross", "jetson"))
_TOKEN = re.compile(r"""[=!<>]=|"[^"]*"|'[^']*'|[\w.-]+|\S""", re.ASCII)
_VERSIONS = {"cuda": r"1\d(\.\d{1,2})?", "python": r"3\.\d{1,2}"}


@dataclass(frozen=True)
class Entry:
    value: Any
    when: Condition = ALWAYS


def _joined(word: str, parts: tuple[Condition, ...]) -> Condition:
    flat: list[Condition] = []
    for part in parts:
        flat += part.parts if isinstance(part, Join) and part.word == word else [part]
    unique = tuple(dict.fromkeys(flat))
    if (decisive := NEVER if word == "and" else ALWAYS) in unique:
        return decisive
    return unique[0] if len(unique) == 1 else Join(word, unique)


def all_of(*parts: Condition) -> Condition:
    return _joined("and", parts)


def any_of(*parts: Condition) -> Condition:
    return _joined("or", parts)


def negated(part: Condition) -> Condition:
    if isinstance(part, Join) and part.word == "not":
        return part.parts[0]
    opposites: dict[Condition, Condition] = {ALWAYS: NEVER, NEVER: ALWAYS}
    return opposites.get(part, Join("not", (part,)))


def on(platform: str) -> Condition:
    system, _, machine = platform.partition("-")
    return all_of(Term(system), Term("x86_64" if machine == "64" else machine))


def terms(condition: Condition) -> Iterator[Term]:
    if isinstance(condition, Term):
        yield condition
    else:
        for part in condition.parts:
            yield from terms(part)


def rewritten(condition: Condition, change: Callable[[Term], Condition]) -> Condition:
    """With each term changed, and whatever that settles left out."""
    if isinstance(condition, Term):
        return change(condition)
    parts = tuple(rewritten(part, change) for part in condition.parts)
    return negated(parts[0]) if condition.word == "not" else _joined(condition.word, parts)


def on_system(condition: Condition, is_windows: bool) -> Condition:
    """What is left of it on win-64, or on every other platform."""

    def settled(term: Term) -> Condition:
        if is_windows and term.subject in _OF_PLATFORMS and not term.operator:
            return ALWAYS if term.subject in ("win", "x86_64") else NEVER
        return NEVER if term == WIN else ALWAYS if term == UNIX else term

    return rewritten(condition, settled)


def _comparison(subject: str, operator: str, value: str) -> Condition:
    if (pattern := _VERSIONS.get(subject.lower())) is None:
        is_key = re.fullmatch(r"[A-Za-z_]\w*", subject) and operator in ("==", "!=")
        if not (is_key and re.fullmatch(r"""(["'])[\w .+-]*\1""", value, re.ASCII)):
            raise ValueError('compare a variant key with plain text, as in blas_impl == "mkl"')
        equal = Term(subject, "==", value[1:-1])
        return equal if operator == "==" else negated(equal)
    subject, value = subject.lower(), value.strip("\"'")
    if not re.fullmatch(pattern, value, re.ASCII):
        raise ValueError(f"{value!r} is no version of {subject}. Expected one like 13 or 3.12")
    if operator == "!=":
        return any_of(Term(subject, "<", value), Term(subject, ">", value))
    return Term(subject, operator, value)


def _operand(tokens: list[str]) -> Condition:
    token = tokens.pop(0)
    word = token.lower()
    if word == "not":
        return negated(_operand(tokens))
    if word == "(":
        inner = _chain(tokens, "or")
        if tokens.pop(0) != ")":
            raise ValueError("a bracket is not closed")
        return inner
    if tokens and tokens[0] in ("==", "!=", "<", "<=", ">", ">="):
        return _comparison(token, tokens.pop(0), tokens.pop(0))
    if word in ("linux-64", "linux-aarch64", "osx-64", "osx-arm64", "win-64"):
        return on(word)
    if word not in WORDS:
        raise ValueError(f"{token!r} is not one of {', '.join(WORDS)}, a platform or a comparison")
    return Term(word)


def _chain(tokens: list[str], word: str) -> Condition:
    parts = []
    while True:
        parts.append(_chain(tokens, "and") if word == "or" else _operand(tokens))
        if not tokens or tokens[0].lower() != word:
            return _joined(word, tuple(parts))
        tokens.pop(0)


def parse(text: object) -> Condition:
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise ValueError(f"is not a condition of at most {MAX_LENGTH} characters, in quotes")
    tokens = _TOKEN.findall(text)
    try:
        condition = _chain(tokens, "or")
        if tokens:
            raise ValueError(f"expected `and` or `or` before {tokens[0]!r}")
    except (IndexError, ValueError) as error:
        reason = "it ends too early" if isinstance(error, IndexError) else error
        raise ValueError(f"is {text!r}, which is not a condition: {reason}.") from None
    return condition
