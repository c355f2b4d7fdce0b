"""The manifest's conditions, such as `linux and cuda >= 12`, as trees.

The constructors simplify as they go, so a condition that is decided equals ALWAYS or NEVER. Each
format spells conditions for its own builder.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from recipe_gen.model.toolkits import PLATFORMS, Release

MAX_LENGTH = 200

NO_LOWER_BOUND: Release = (0, 0)
NO_UPPER_BOUND: Release = (1000, 0)


class Span(NamedTuple):
    """The releases from `first` up to, but not including, `end`."""

    first: Release
    end: Release

    def includes(self, other: "Span") -> bool:
        return self.first <= other.first and other.end <= self.end

    def overlaps(self, other: "Span") -> bool:
        return self.first < other.end and other.first < self.end


class Term(NamedTuple):
    """A word such as `linux`, or a comparison such as `python < 3.10` or `blas_impl == "mkl"`."""

    subject: str
    operator: str = ""
    value: str = ""

    @property
    def is_word(self) -> bool:
        return not self.operator

    @property
    def compares_variant_key(self) -> bool:
        """Whether it compares a key of the builder's variant files with text."""
        return not self.is_word and self.subject not in _VERSION_PATTERNS

    @property
    def span(self) -> Span:
        """The releases for which a comparison of versions holds. "12" stands for every 12.x."""
        major, _, minor = self.value.partition(".")
        if minor:
            first, end = (int(major), int(minor)), (int(major), int(minor) + 1)
        else:
            first, end = (int(major), 0), (int(major) + 1, 0)
        return {
            "==": Span(first, end),
            ">=": Span(first, NO_UPPER_BOUND),
            ">": Span(end, NO_UPPER_BOUND),
            "<": Span(NO_LOWER_BOUND, first),
            "<=": Span(NO_LOWER_BOUND, end),
        }[self.operator]


class Compound(NamedTuple):
    """Conditions under a logical operator. `not` has exactly one part."""

    operator: Literal["and", "or", "not"]
    parts: tuple["Condition", ...]


Condition = Term | Compound

ALWAYS = Compound("and", ())
NEVER = Compound("or", ())

CPU = Term("cpu")
CUDA = Term("cuda")
ROCM = Term("rocm")
LINUX = Term("linux")
WIN = Term("win")
UNIX = Term("unix")
CROSS = Term("cross")
JETSON = Term("jetson")

_PLATFORM_WORDS = ("linux", "osx", "win", "unix", "x86_64", "aarch64", "arm64")
WORDS = ("cpu", "cuda", "rocm", *_PLATFORM_WORDS, "cross", "jetson")

_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_TOKEN = re.compile(r"""[=!<>]=|"[^"]*"|'[^']*'|[\w.-]+|\S""", re.ASCII)
_VERSION_PATTERNS = {"cuda": r"1\d(\.\d{1,2})?", "python": r"3\.\d{1,2}"}


@dataclass(frozen=True)
class Entry:
    """An item of a list, and the condition under which the list has it."""

    value: Any  # a str, or in the lists that allow them, a Jinja or an Expand
    when: Condition = ALWAYS


def _combined(operator: Literal["and", "or"], parts: tuple[Condition, ...]) -> Condition:
    flattened: list[Condition] = []
    for part in parts:
        if isinstance(part, Compound) and part.operator == operator:
            flattened += part.parts
        else:
            flattened.append(part)
    distinct = tuple(dict.fromkeys(flattened))

    decisive = NEVER if operator == "and" else ALWAYS
    if decisive in distinct:
        return decisive
    if len(distinct) == 1:
        return distinct[0]
    return Compound(operator, distinct)


def all_of(*parts: Condition) -> Condition:
    return _combined("and", parts)


def any_of(*parts: Condition) -> Condition:
    return _combined("or", parts)


def negated(condition: Condition) -> Condition:
    if condition == ALWAYS:
        return NEVER
    if condition == NEVER:
        return ALWAYS
    if isinstance(condition, Compound) and condition.operator == "not":
        return condition.parts[0]
    return Compound("not", (condition,))


def constant(holds: bool) -> Condition:
    return ALWAYS if holds else NEVER


def system_of(platform: str) -> str:
    """linux, osx or win."""
    return platform.partition("-")[0]


def _machine_of(platform: str) -> str:
    machine = platform.partition("-")[2]
    return "x86_64" if machine == "64" else machine


def platform_words(platform: str) -> set[str]:
    """The words that hold on a platform, such as linux, unix and x86_64."""
    words = {system_of(platform), _machine_of(platform)}
    if "win" not in words:
        words.add("unix")
    return words


def on(platform: str) -> Condition:
    """The condition that holds on this platform alone."""
    return all_of(Term(system_of(platform)), Term(_machine_of(platform)))


def terms(condition: Condition) -> Iterator[Term]:
    if isinstance(condition, Term):
        yield condition
    else:
        for part in condition.parts:
            yield from terms(part)


def rewritten(condition: Condition, replace: Callable[[Term], Condition]) -> Condition:
    """Replaces each term, and simplifies the result."""
    if isinstance(condition, Term):
        return replace(condition)
    parts = tuple(rewritten(part, replace) for part in condition.parts)
    if condition.operator == "not":
        return negated(parts[0])
    return _combined(condition.operator, parts)


def assuming_windows(condition: Condition) -> Condition:
    """What is left to decide on win-64."""

    def decide(term: Term) -> Condition:
        if term.is_word and term.subject in _PLATFORM_WORDS:
            return constant(term.subject in platform_words("win-64"))
        return term

    return rewritten(condition, decide)


def assuming_unix(condition: Condition) -> Condition:
    """What is left to decide on every platform but win-64."""
    decided = {WIN: NEVER, UNIX: ALWAYS}
    return rewritten(condition, lambda term: decided.get(term, term))


def _version_comparison(subject: str, operator: str, token: str) -> Condition:
    version = token.strip("\"'")
    if not re.fullmatch(_VERSION_PATTERNS[subject], version, re.ASCII):
        raise ValueError(f"{version!r} is no version of {subject}. Expected one like 13 or 3.12")
    if operator == "!=":
        # Not the negation of ==, which would also hold in the CPU variant.
        return any_of(Term(subject, "<", version), Term(subject, ">", version))
    return Term(subject, operator, version)


def _key_comparison(key: str, operator: str, token: str) -> Condition:
    is_key = re.fullmatch(r"[A-Za-z_]\w*", key)
    is_quoted_text = re.fullmatch(r"""(["'])[\w .+-]*\1""", token, re.ASCII)
    if not (is_key and operator in ("==", "!=") and is_quoted_text):
        raise ValueError('compare a variant key with plain text, as in blas_impl == "mkl"')
    is_equal = Term(key, "==", token[1:-1])
    return is_equal if operator == "==" else negated(is_equal)


class _Parser:
    """Recursive descent. `not` binds tightest, then `and`, then `or`."""

    def __init__(self, text: str) -> None:
        self._tokens: list[str] = _TOKEN.findall(text)

    def parse(self) -> Condition:
        condition = self._disjunction()
        if self._tokens:
            raise ValueError(f"expected `and` or `or` before {self._tokens[0]!r}")
        return condition

    def _take(self) -> str:
        if not self._tokens:
            raise ValueError("it ends too early")
        return self._tokens.pop(0)

    def _take_if(self, keyword: str) -> bool:
        is_next = bool(self._tokens) and self._tokens[0].lower() == keyword
        if is_next:
            self._take()
        return is_next

    def _disjunction(self) -> Condition:
        parts = [self._conjunction()]
        while self._take_if("or"):
            parts.append(self._conjunction())
        return any_of(*parts)

    def _conjunction(self) -> Condition:
        parts = [self._operand()]
        while self._take_if("and"):
            parts.append(self._operand())
        return all_of(*parts)

    def _operand(self) -> Condition:
        if self._take_if("not"):
            return negated(self._operand())
        if self._take_if("("):
            inner = self._disjunction()
            if self._take() != ")":
                raise ValueError("a bracket is not closed")
            return inner
        return self._term()

    def _term(self) -> Condition:
        token = self._take()
        word = token.lower()
        if self._tokens and self._tokens[0] in _COMPARISONS:
            operator, value = self._take(), self._take()
            if word in _VERSION_PATTERNS:
                return _version_comparison(word, operator, value)
            return _key_comparison(token, operator, value)
        if word in PLATFORMS:
            return on(word)
        if word in WORDS:
            return Term(word)
        raise ValueError(f"{token!r} is not one of {', '.join(WORDS)}, a platform or a comparison")


def parse(text: object) -> Condition:
    """The message of its ValueError follows the name of the key that holds the text."""
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise ValueError(f"is not a condition of at most {MAX_LENGTH} characters, in quotes")
    try:
        return _Parser(text).parse()
    except ValueError as error:
        raise ValueError(f"is {text!r}, which is not a condition: {error}.") from None
