"""Streams a log, and finds its errors."""

import collections
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from recipe_gen.errors import InputError
from recipe_gen.explain import lines
from recipe_gen.explain.lines import Rank
from recipe_gen.urls import hide_credentials

_BLOCK = 2**20
_LINE = 2000  # characters kept from each end of a longer line
_BEFORE, _AFTER = 12, 80  # lines of context; CMake quotes a whole run of nvcc
_KEPT = 8  # errors of each rank
_LAST = 30  # lines at the end of a log, of which any may be a message

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_DECORATION = re.compile(
    rf"{_COLOUR.pattern}|##\[error\]"
    # A CI's job and step, its timestamp, and its mark for the stream
    r"|^(?:[^\t]{0,80}\t[^\t]{0,80}\t)?\ufeff?\[?\d{4}-\d\d-\d\dT[\d:.]+Z\]? ?(?:\d\d[OE]\+? ?)?"
)
_MARGIN = re.compile(
    # Docker's, rattler-build's and torchrun's
    r"^(?:#\d+ )?(?:\d+\.\d+ )?(?:(?: │)+(?: |$))?(?:\[rank\d+\]: ?)?"
    # Ray's and vLLM's, pytest's, and MSBuild's
    r"(?:\(\w+ pid=\d+[^)]{0,40}\) ?)?(?:ERROR [\d-]+ [\d:.]+ \[?[\w./]+:\d+\] ?)?"
    r"(?:E(?=   )|\d+>)?"
)
_PATH_OF_URL = re.compile(r"(?<= url: )/\S*")  # urllib3 names the host apart from the rest
_ANY_HOST = "https://host"
_IN_A_PATH = re.compile(rb"error(?=\w{0,40}(?:\.[a-z]|/))")
_PLACEHOLDER = re.compile(r"(?<![^\s'\"=:(])(-[IL])?/[^\s'\"]{0,400}?_placehold\w*")


@dataclass
class Error:
    rank: Rank
    number: int
    line: str
    before: list[str]
    after: list[str] = field(default_factory=list)


def without_credentials(line: str) -> str:
    def public_path(match: re.Match[str]) -> str:
        return hide_credentials(_ANY_HOST + match[0]).removeprefix(_ANY_HOST)

    if "://" in line:
        line = hide_credentials(_COLOUR.sub("", line))
    return _PATH_OF_URL.sub(public_path, line) if " url: /" in line else line


def clean(raw: bytes) -> str:
    # Credentials go first: a URL that has been cut in two is no longer recognised.
    line = without_credentials(raw.decode(errors="replace"))
    if len(line) > 2 * _LINE:
        line = f"{line[:_LINE]} ... {line[-_LINE:]}"
    line = _MARGIN.sub("", _DECORATION.sub("", line).lstrip("\ufeff"))
    line = line.replace("\u2018", "'").replace("\u2019", "'")  # quotes follow the locale
    line = line.replace("\u201c", '"').replace("\u201d", '"')
    return (_PLACEHOLDER.sub(r"\1$PREFIX", line) if "_placehold" in line else line).rstrip()


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    """Whole lines, but for those longer than a block, which lose their middle."""
    block = stream.read(_BLOCK)
    if b"\0" in block[:512]:
        raise InputError("the log is compressed, binary or UTF-16. Give it as plain UTF-8 text.")
    # Where lines end in LF, a CR only redraws one, and does not count towards line numbers.
    ends_in_cr = b"\r" in block and b"\n" not in block.rstrip() and b"\r\n" not in block
    rest = b""
    while block:
        if ends_in_cr:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        whole, newline, rest = (rest + block).rpartition(b"\n")
        rest = rest if len(rest) <= _BLOCK else rest[:_LINE] + rest[-_LINE:]
        if newline:
            yield whole
        block = stream.read(_BLOCK)
    yield rest


def _folded(raw: bytes) -> bytes:
    """For finding words. Many builds have -Werror, or a file named error, on every line."""
    lower = raw.lower().replace(b"-werror", b"")
    return _IN_A_PATH.sub(b"", lower) if b"error" in lower else lower


def _last_drawn(raw: bytes) -> bytes:
    return raw.rstrip(b"\r").rpartition(b"\r")[2]


def _last_lines(recent: Sequence[tuple[int, bytes]], since: int) -> Iterator[Error]:
    texts = [clean(raw) for _, raw in recent]
    for i, ((number, _), line) in enumerate(zip(recent, texts, strict=True)):
        before = ["", *texts[:i]]
        is_part = lines.is_quoted(line, under=before[-1]) or lines.is_in_a_warning(line, before)
        if number > since and lines.may_be_a_message(line) and not is_part:
            yield Error(Rank.UNMARKED, number, line, before[-_BEFORE:], texts[i + 1 :])


def errors(stream: BinaryIO) -> list[Error]:
    """The first few errors of each rank, and then the last lines. The real error is the first."""
    found: dict[Rank, list[Error]] = collections.defaultdict(list)
    unfinished: list[Error] = []  # those that still lack lines of context
    recent = collections.deque([(0, b"")], maxlen=_LAST)
    number, went_on, is_final = 0, 0, False
    for block in _blocks(stream):
        # Most blocks, and most lines of the rest, are passed over without being decoded.
        lower = block if is_final else _folded(block)
        words = [] if is_final else [word for word in lines.WORDS if word in lower]
        if (words or found) and not is_final:
            words += [word for word in lines.PROGRESS_WORDS if word in lower]
        if not words and not unfinished:
            number += block.count(b"\n") + 1
            last = block.rsplit(b"\n", _LAST)[-_LAST:]
            recent.extend(enumerate(map(_last_drawn, last), number - len(last) + 1))
            continue
        has_word = re.compile(b"|".join(map(re.escape, words)) or b"(?!)").search
        for whole, folded in zip(block.split(b"\n"), lower.split(b"\n"), strict=True):
            number += 1
            is_of_note = has_word(folded)
            for raw in whole.rstrip(b"\r").split(b"\r"):
                if unfinished:
                    line = clean(raw)
                    for error in unfinished:
                        error.after.append(line)
                    unfinished = [error for error in unfinished if len(error.after) < _AFTER]
                if is_of_note and not is_final:
                    line = clean(raw)
                    if lines.WENT_ON.search(line):
                        found.clear()
                        unfinished, went_on = [], number
                    elif (
                        Rank.TOOL not in found
                        and (rank := lines.rank(line)) is not None
                        and len(found.get(rank, ())) < _KEPT
                        and not lines.is_quoted(line, under=clean(recent[-1][1]))
                    ):
                        before = [clean(old) for _, old in list(recent)[-_BEFORE:]]
                        unfinished.append(Error(rank, number, line, before))
                        found[rank].append(unfinished[-1])
                    if Rank.TOOL in found or Rank.EXCEPTION in found:
                        is_final = bool(lines.GAVE_UP.search(line))
                recent.append((number, raw))
    ranked = [error for rank in sorted(found) for error in found[rank]]
    if number > _LAST and not any(rank <= Rank.VAGUE for rank in found):
        return ranked  # a whole log, and no excerpt, in which nothing failed
    return [*ranked, *_last_lines(recent, since=went_on)]
