"""What the words of a command say about what it should leave behind."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_SHELL = re.compile(r"(ba|da|z)?sh")
_SHELL_OPERATOR = re.compile(r"[;&|()\n]+")
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)
# These patterns are for one call: the program's file name and its arguments, joined by spaces.
_PIP = r"pip[\d.]*( -\S+( [^-\s]\S*)?)*"
_INSTALL = re.compile(rf"(^| )({_PIP} (install|sync)|uv (sync|add))( |$)")
_WHEEL_BUILD = re.compile(rf"(^| )({_PIP} wheel|uv build|-m build|pyproject-build)( |$)")
_PIP_BUILD = re.compile(rf"(^| ){_PIP} (install|wheel) ")
_EDITABLE = re.compile(r" (-[a-zA-Z]*e|--editable|-r|--requirement)")  # a list may hold such a one
_NO_RESULT_WANTED = re.compile(r" (--dry-run|--help|-h|--sdist)( |$)")
# Programs that never skip work because an earlier result is there, and those that build nothing.
_NEVER_REUSES = re.compile(
    r"(\$\{?(CC|CXX|CUDACXX)\}?|nvcc|hipcc|cc|c\+\+|([\w-]+-)?(gcc|g\+\+|clang|clang\+\+)(-\d+)?"
    r"|true|echo|printf|printenv|env|which|command -v|test|cd|mkdir|rm|ls|cat|export|set"
    r"|nvidia-smi|rocminfo|configure|meson (setup|configure))( .*)?"
    r"|cmake(?!.* --(build|install|workflow)\b)( .*)?|.* (--version|--help|clean)",
    re.DOTALL,
)


def _script_calls(script: str) -> Iterator[list[str]]:
    lexer = shlex.shlex(script.replace("\\\n", " "), posix=True, punctuation_chars=";&|()\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # the shell has more ways to quote than shlex
        tokens = script.split()
    call: list[str] = []
    for token in [*tokens, ";"]:
        if _SHELL_OPERATOR.fullmatch(token):
            yield from _calls(call)
            call = []
        else:
            call.append(token)


def _calls(words: Sequence[str]) -> Iterator[list[str]]:
    """Each program that is called, with its arguments, also in the script of `sh -c`."""
    if not words:
        return
    if _ASSIGNMENT.fullmatch(words[0]) or (words[0] == "env" and len(words) > 1):
        yield from _calls(words[1:])
        return
    if _SHELL.fullmatch(Path(words[0]).name):
        for flag, script in itertools.pairwise(words[1:]):
            if re.fullmatch(r"-[a-z]*c", flag):
                yield from _script_calls(script)
                return
    yield list(words)


@dataclass(frozen=True)
class CommandLine:
    words: Sequence[str]

    def _spelt_calls(self) -> list[str]:
        return [" ".join([Path(call[0]).name, *call[1:]]) for call in _calls(self.words)]

    @property
    def builds_package(self) -> bool:
        """It is pip, uv or build, asked for a wheel or an installation."""
        calls = (call for call in self._spelt_calls() if not _NO_RESULT_WANTED.search(call))
        return any(_INSTALL.search(call) or _WHEEL_BUILD.search(call) for call in calls)

    @property
    def may_reuse_results(self) -> bool:
        """It may have left an earlier build's library in place, as make does.

        What pip builds is judged in its wheel or where it is installed, unless it is editable.
        """
        return not all(
            _NEVER_REUSES.fullmatch(call)
            or (_PIP_BUILD.search(call) and not _EDITABLE.search(call))
            for call in self._spelt_calls()
        )

    @property
    def install_arguments(self) -> list[str]:
        """What follows `pip install` and the like. `uv sync` installs the current folder."""
        arguments = []
        for call, spelt in zip(_calls(self.words), self._spelt_calls(), strict=True):
            install = _INSTALL.search(spelt)
            if install and not _NO_RESULT_WANTED.search(spelt):
                arguments += call[len(spelt[: install.end()].split()) :]
                if "pip" not in install[0]:
                    arguments.append(".")
        return arguments

    @property
    def paths(self) -> list[Path]:
        """The files and folders that it names, if they exist. Links are not followed."""
        pieces = (piece for word in self.words for piece in re.findall(r"[^\s=\"';&|<>]+", word))
        whole_words = (word for call in _calls(self.words) for word in call)
        named = dict.fromkeys(map(os.path.expanduser, [*pieces, *whole_words]))
        return [Path(os.path.abspath(name)) for name in named if os.path.exists(name)]
