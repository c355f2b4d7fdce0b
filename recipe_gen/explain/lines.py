"""What a line of a log is: an error, quoted source, or the rest of a message."""

import enum
import itertools
import re
from collections.abc import Sequence


class Rank(enum.IntEnum):
    """Of several errors, the first of the lowest rank is the real one."""

    TOOL = 0  # the own words of a compiler, linker, loader or solver
    EXCEPTION = 1
    PLAIN = 2
    SECOND_HAND = 3  # only says that something else failed
    VAGUE = 4
    # These count only if their cause is known.
    NOTICE = 5  # a warning that GPU code cannot be loaded or run
    HINT = 6  # a warning that good builds print too, so it counts only beside an error
    UNMARKED = 7  # one of the log's last lines, where an excerpt has its bare message


_RANKS = {
    Rank.TOOL: re.compile(
        r"[:)] ?(?:fatal |catastrophic |internal compiler )?error(?: #[\w-]+| [A-Z]+\d+)? ?: "
        r"|^\s*(?:nvcc|ptxas|nvlink)\b.{0,300}? (?:fatal|error) *:|^\s*Killed$|\d Killed "
        r"|undefined reference to|recompile with -fPIC|ld: cannot find|^\s*CMake Error"
        r"|file (?:truncated|too short|format not recognized)|file not recognized"
        r"|undefined symbol: |nothing provides|error trying to exec|Command line error D\d"
        r"|multiple definition of|relocation truncated|\*\*\* No rule to make|died due to signal"
        r"|__cuda\b.{0,80}(?:missing on the system|no candidates)"
    ),
    Rank.EXCEPTION: re.compile(
        r"^\s*(?:[\w.]+\.)?\w*(?:Error|Exception)(?:: |:?$)|^FAILED [\w.]+ \w"
        r"|cannot open shared object file|version .[A-Z]+_[\d.]+' not found"
    ),
    Rank.PLAIN: re.compile(
        r"(?i)^\W*(?:\w+: )?(?:error|fatal|fatal error)\b ?:|: (?:command )?not found$"
        r"|^\s*unable to execute .{0,300}: No such file"
    ),
    Rank.VAGUE: re.compile(  # but not as the name of a file or function
        r"(?i)(?<![/'-])\b(?:error|failed)\b(?![/(]|\.\w)|: No such file or directory$"
        r"|(?-i:[a-z]Error: )"
    ),
}
_NOT_AN_ERROR = re.compile(
    r"(?i:warning ?(?:#[\w-]+|[A-Z]+\d+)? ?:|\bnote: )|^\s*\d+ \| |^\s*-- "
    r"|^\W*(?:WARNING\b|W\d{4} )|\[WARNING\]| W (?:tensorflow|external)/"
)
_OPENS_AN_ERROR = re.compile(r"[Ee]rror: ")
_HARMLESS = re.compile(
    r"(?i)\b(?:warn|info\b|debug\b|optional|skip|ignor|disabl|fall(?:ing|s)? ?back|instead)"
    r"|\b(?:building|compiling|using|for) (?:\w+ ){0,3}(?:cpu|without)\b|\bcpu.only (?:build|mode)"
    r"|^\s*(?:checking|copying|adding|creating|#|\+ )"
)
_WARNINGS = {
    Rank.NOTICE: re.compile(
        r"can't load C\+\+/CUDA|is not compatible with the current PyTorch"
        r"|CUDA initialization: (?:The NVIDIA driver|CUDA unknown|Unexpected error)"
        r"|(?:Failed to|[Cc]ould not) (?:load|import) (?:custom C\+\+|image Python|.{0,40}\b_C\b)"
        r"|An issue occurred while importing|was compiled without GPU support"
        r"|Could not load dynamic library '(?:lib)?cu(?!da)"
    ),
    Rank.HINT: re.compile(r"but nvcc was not found|Error checking compiler version for cl\b"),
}
_COMMAND = re.compile(r" -[DIW]\w")
_SECOND_HAND = re.compile(
    r"collect2: error|ld returned|CalledProcessError|subprocess-exited|Command errored out"
    r"|Error compiling objects|Error building extension '\w+'$"
    r"|command .{0,300}failed with exit|error MSB(?:3721|6006|8066)"
)
# Errors before one of these were a configure step's trials, or were caught.
WENT_ON = re.compile(r"running build_ext|-- Configuring done|Successfully (?:built|installed)")
GAVE_UP = re.compile(
    r"ninja: build stopped|make(?:\[\d+\])?: \*\*\*|error: [Cc]ommand .{0,300} failed"
    r"|did not run successfully|Configuring incomplete"
)
# A line with none of these, in lower case, has no rank. Each costs a pass over the whole log.
WORDS = (
    b"error,fatal,fail,killed,undefined,not ,truncated,too ,provides,__cuda,exception,***,no such,"
    b"multiple def,can't,without gpu"
).split(b",")
# With none of these either, it neither goes on nor gives up. They matter only after an error.
PROGRESS_WORDS = (b"running", b"configuring", b"successfully", b"stopped")

# Compilers and Python print a line of source under each of these.
_QUOTES_SOURCE = re.compile(
    r'\d\)?: (?:warning|note|remark|\w+Warning)(?: #[\w-]+)?: |^\s*File "[^"]+", line \d'
)
_CARET = re.compile(r"[\s|~]*\^[\s~^]*")
_NUMBERED_SOURCE = re.compile(r"\s*\d+ \|")


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def rank(line: str) -> Rank | None:
    last = Rank.EXCEPTION if _COMMAND.search(line) else Rank.VAGUE
    ranks = (rank for rank, pattern in _RANKS.items() if rank <= last and pattern.search(line))
    found = next(ranks, None)
    if found is None or _NOT_AN_ERROR.search(_OPENS_AN_ERROR.split(line, 1)[0]):
        return next((rank for rank, pattern in _WARNINGS.items() if pattern.search(line)), None)
    return max(found, Rank.SECOND_HAND) if _SECOND_HAND.search(line) else found


def may_be_a_message(line: str) -> bool:
    """Whether a line that does not say "error" could still be one."""
    return bool(line) and not any(p.search(line) for p in (_NOT_AN_ERROR, _COMMAND, _HARMLESS))


def is_in_a_warning(line: str, before: Sequence[str]) -> bool:
    outer = (text for text in reversed(before) if text and _indent(text) < _indent(line))
    return "warning" in next(outer, "").lower()


def is_quoted(line: str, under: str) -> bool:
    """Whether a line that looks like an error is source code, quoted by the line above."""
    if not _QUOTES_SOURCE.search(under):
        return False
    # Older clangs do not indent what they quote.
    return _indent(line) > _indent(under) or rank(line) in (None, Rank.VAGUE)


def continuation(line: str, after: Sequence[str]) -> list[str]:
    """The lines after an error that are still its message, less the blank ones."""
    if line.lstrip().startswith("CMake Error"):
        block = itertools.takewhile(lambda text: not text or _indent(text) > _indent(line), after)
        if indented := list(filter(None, block)):
            return indented
    if line.endswith(":"):
        after = list(itertools.dropwhile(lambda text: not text, after))
    rest: list[str] = []
    for text, below in itertools.pairwise([*after[:4], ""]):
        is_source = _NUMBERED_SOURCE.match(text) or _CARET.fullmatch(below)
        is_another = _NOT_AN_ERROR.search(text) or rank(text) not in (None, Rank.VAGUE)
        is_announced = not rest and line.endswith(":")
        if not text or is_source or (is_another and not is_announced):
            break
        rest.append(text)
    return rest[:3]
