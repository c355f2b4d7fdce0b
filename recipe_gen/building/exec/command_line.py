"""What the words of a command say about what it should leave behind."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_SHELL = re.compile(r"(ba|da|z)?sh")
_SHELL_OPERATOR = re.compile(r"[;&|()\n]+")
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)
_POSSIBLE_PATH = re.compile(r"[^\s=\"';&|<>]+")
_PRINT_SYS_PATH = "import sys; print(*sys.path, sep='\\n')"

# These patterns are for the text of one call: the program's file name and its arguments.
_PIP = r"pip[\d.]*( -\S+( [^-\s]\S*)?)*"
_INSTALL = re.compile(rf"(^| )({_PIP} (install|sync)|uv (sync|add))( |$)")
_WHEEL_BUILD = re.compile(rf"(^| )({_PIP} wheel|uv build|-m build|pyproject-build)( |$)")
_PIP_BUILD = re.compile(rf"(^| ){_PIP} (install|wheel) ")
_MAY_BE_EDITABLE = re.compile(r" (-[a-zA-Z]*e|--editable|-r|--requirement)")
_NO_RESULT_WANTED = re.compile(r" (--dry-run|--help|-h|--sdist)( |$)")
# Programs that never skip work because an earlier result is there, and those that build nothing.
_NEVER_REUSES = re.compile(
    r"(\$\{?(CC|CXX|CUDACXX)\}?|nvcc|hipcc|cc|c\+\+|([\w-]+-)?(gcc|g\+\+|clang|clang\+\+)(-\d+)?"
    r"|true|echo|printf|printenv|env|which|command -v|test|cd|mkdir|rm|ls|cat|export|set"
    r"|nvidia-smi|rocminfo|configure|meson (setup|configure))( .*)?"
    r"|cmake(?!.* --(build|install|workflow)\b)( .*)?|.* (--version|--help|clean)",
    re.DOTALL,
)


def _shell_tokens(script: str) -> list[str]:
    lexer = shlex.shlex(script.replace("\\\n", " "), posix=True, punctuation_chars=";&|()\n")
    lexer.whitespace = " \t\r"
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError:  # the shell has more ways to quote than shlex
        return script.split()


def _script_calls(script: str) -> Iterator[list[str]]:
    words: list[str] = []
    for token in _shell_tokens(script):
        if _SHELL_OPERATOR.fullmatch(token):
            yield from _calls(words)
            words = []
        else:
            words.append(token)
    yield from _calls(words)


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


def _text(call: list[str]) -> str:
    program, *arguments = call
    return " ".join([Path(program).name, *arguments])


def _builds_package(call: str) -> bool:
    if _NO_RESULT_WANTED.search(call):
        return False
    return bool(_INSTALL.search(call) or _WHEEL_BUILD.search(call))


def _may_reuse_results(call: str) -> bool:
    if _NEVER_REUSES.fullmatch(call):
        return False
    # What pip builds is judged in its wheel or where it is installed, unless it is editable.
    return not _PIP_BUILD.search(call) or bool(_MAY_BE_EDITABLE.search(call))


@dataclass(frozen=True)
class CommandLine:
    words: Sequence[str]

    @property
    def builds_package(self) -> bool:
        """It is pip, uv or build, asked for a wheel or an installation."""
        return any(_builds_package(_text(call)) for call in _calls(self.words))

    @property
    def may_reuse_results(self) -> bool:
        """It may have left an earlier build's library in place, as make does."""
        return any(_may_reuse_results(_text(call)) for call in _calls(self.words))

    @property
    def install_arguments(self) -> list[str]:
        """What follows `pip install` and the like. `uv sync` installs the current folder."""
        arguments = []
        for call in _calls(self.words):
            text = _text(call)
            install = _INSTALL.search(text)
            if not install or _NO_RESULT_WANTED.search(text):
                continue
            words_before = len(text[: install.end()].split())
            arguments += call[words_before:]
            if "pip" not in install[0]:
                arguments.append(".")
        return arguments

    @property
    def paths(self) -> list[Path]:
        """The files and folders that it names, if they exist. Links are not followed."""
        candidates = _POSSIBLE_PATH.findall(" ".join(self.words))  # as in --target=FOLDER
        for call in _calls(self.words):
            candidates += call  # a whole word may be a path with spaces
        names = dict.fromkeys(map(os.path.expanduser, candidates))
        return [Path(os.path.abspath(name)) for name in names if os.path.exists(name)]

    def _python(self) -> str | None:
        """The interpreter that it is, or the one beside its pip, or else the one on PATH."""
        program = Path(shutil.which(self.words[0]) or "")
        if re.fullmatch(r"python[\d.]*t?", program.name):
            return str(program)
        if re.fullmatch(r"pip[\d.]*|pyproject-build", program.name):
            return shutil.which("python3", path=program.parent)
        return shutil.which("python3")

    def python_path(self) -> list[str]:
        """Where its Python finds packages at this moment, and then where ours does."""
        python = self._python()
        if python is None:
            return sys.path
        query = [python, "-c", _PRINT_SYS_PATH]
        result = subprocess.run(query, capture_output=True, text=True, check=False)
        return [*filter(None, result.stdout.splitlines()), *sys.path]
