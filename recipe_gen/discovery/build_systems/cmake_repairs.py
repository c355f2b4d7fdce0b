"""Gets a CMake configure past its errors.

Nothing that the project needs is installed, and its downloads are off, so commands fail. A missing
target, library or source file is supplied. Any other command is skipped in the scratch copy.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from recipe_gen.discovery import workspace
from recipe_gen.discovery.build_systems.cmake_trace import Command
from recipe_gen.discovery.build_systems.toolchain import Toolchain

_LOCATION = r"(.+?):(\d+) \((\w+)\)"  # FILE:LINE (COMMAND)
_NEVER_SKIPPED = ("project", "enable_language", "cmake_minimum_required")
_NOTFOUND_VARIABLE = re.compile(r"\s(\w+)(?: \(ADVANCED\))? (?:linked by|used as)")
_MISSING_SOURCE = re.compile(r"Cannot find source file: (\S+)")
_IMPORTED_TARGET = re.compile(r"[\w.+-]+::[\w.+:-]*\w")


class Error(NamedTuple):
    message: str
    file: Path | None = None  # the innermost of the project's files in the call stack
    line: int = 0
    command: str = ""


def _parse_error(text: str, source: Path, root: Path) -> Error:
    body = re.sub(rf"^ at {_LOCATION}:|(?s:Call Stack.*)", "", text)
    message = " ".join(body.split()).lstrip(": ")
    for name, line, command in re.findall(rf"(?m)^(?: at |  ){_LOCATION}:?$", text):
        file = source / name
        if file.is_relative_to(root) and file.is_file():
            return Error(message, file, int(line), command)
    return Error(message)


def errors_in(log: str, source: Path, root: Path) -> list[Error]:
    texts = re.findall(r"(?s)CMake Error(.*?)(?=\nCMake \w|\n-- |\Z)", log)
    return [_parse_error(text, source, root) for text in texts]


def trace_overflow(commands: Sequence[Command], root: Path) -> list[Error]:
    """Blames the top-level command that was running when the trace grew too long."""
    for command in reversed(commands):
        if command.is_top_level:
            file = Path(os.path.normpath(root / command.file))
            return [Error("too long to trace", file, command.line, command.spelling)]
    return []


def _skipped_line(line: bytes, command: str) -> bytes:
    """Turns a call into one of _skipped(), which does nothing, but shows in the trace."""
    replacement = f"_skipped({command} "
    if command.lower() in ("if", "elseif", "while"):  # the block still has to be opened
        replacement = f"{command}(FALSE)\n{replacement}"
    return re.sub(rf"(?<![\w(]){command}\s*\(".encode(), replacement.encode(), line, count=1)


def _is_export(command: Command) -> bool:
    if command.name == "install":
        return command.arguments[:1] == ["EXPORT"]
    return command.name == "export"


class Repairs:
    """The changes that one configure has needed so far."""

    def __init__(self, toolchain: Toolchain, has_cuda: bool) -> None:
        self.targets: set[str] = set()  # for stand_ins.cmake to define
        self.defines: dict[str, str] = {}  # for CMake's command line
        self.missing_files: list[str] = []
        self.skipped_commands: dict[str, str] = {}  # each one's error, by FILE:LINE
        self._toolchain = toolchain
        self._has_cuda = has_cuda
        self._originals: dict[Path, bytes | None] = {}  # None for a file that was created

    def apply(self, errors: Sequence[Error], commands: Sequence[Command]) -> bool:
        """Returns whether anything changed, so that another configure is worth trying."""
        before = self._snapshot()
        lacks_source = any("Cannot find source file" in error.message for error in errors)
        # From the last line up, since skipping a command may add a line.
        for error in sorted(set(errors), key=lambda error: error.line, reverse=True):
            is_consequence = lacks_source and "No SOURCES" in error.message
            if not self._supply(error, commands) and not is_consequence:
                self._skip_failed_command(error)
        return self._snapshot() != before

    def undo(self) -> None:
        for path, content in self._originals.items():
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content)

    def _snapshot(self) -> object:
        files = [path.read_bytes() for path in self._originals]
        return set(self.targets), dict(self.defines), list(self.missing_files), files

    def _supply(self, error: Error, commands: Sequence[Command]) -> bool:
        """Returns whether the error is of a kind that can be repaired without skipping it."""
        if "links to:" in error.message or "link interface of target" in error.message:
            self._supply_targets(error, commands)
            return True
        if "set to NOTFOUND" in error.message:
            self._supply_paths(error)
            return True
        if error.file and (source := _MISSING_SOURCE.search(error.message)):
            return self._supply_source(Path(os.path.normpath(error.file.parent / source[1])))
        if "export" in error.message.lower():
            return self._skip_exports(commands)
        return False

    def _supply_targets(self, error: Error, commands: Sequence[Command]) -> None:
        """CMake names one missing target at a time, so this takes all that anything links."""
        self.targets.update(_IMPORTED_TARGET.findall(error.message))
        for command in commands:
            if "link" in command.name:
                self.targets.update(_IMPORTED_TARGET.findall(" ".join(command.arguments)))

    def _supply_paths(self, error: Error) -> None:
        prefix = self._toolchain.prefix
        for variable in _NOTFOUND_VARIABLE.findall(error.message):
            if "INC" in variable.upper():
                self.defines[variable] = f"{prefix}/include"
            else:
                library = re.sub(r"(?i)^CUDA_|_LIB\w*$", "", variable).lower()
                self.defines[variable] = f"{prefix}/lib/lib{library}.so"

    def _supply_source(self, path: Path) -> bool:
        """Not for a file of the repository around the project, whose absence gets a TODO."""
        root, scratch = self._toolchain.root, self._toolchain.scratch
        is_in_source = path.is_relative_to(scratch / workspace.SOURCE)
        if not path.is_relative_to(root if is_in_source else scratch):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._originals.setdefault(path, None)
        self.missing_files.append(self._toolchain.relative(path))
        return True

    def _skip_exports(self, commands: Sequence[Command]) -> bool:
        """Exported targets are for use from C++, so these are skipped without a TODO.

        Returns whether any was skipped. `skipped_with_cuda` tells the later configure without
        CUDA that a command also fails with CUDA, so its failure does not rule out a CPU variant.
        """
        has_skipped = False
        for command in filter(_is_export, commands):
            file = self._toolchain.root / command.file
            if self._has_cuda:
                self._toolchain.skipped_with_cuda.add(self._identity(file, command.line))
            has_skipped |= self._skip(file, command.line, command.name)
        return has_skipped

    def _skip_failed_command(self, error: Error) -> None:
        if not error.file or error.command.lower() in _NEVER_SKIPPED:
            return
        identity = self._identity(error.file, error.line)
        if self._has_cuda:
            self._toolchain.skipped_with_cuda.add(identity)
        elif identity not in self._toolchain.skipped_with_cuda:
            return  # it fails for lack of CUDA, so the project has no CPU build
        self._skip(error.file, error.line, error.command)
        # stand_ins.cmake defines the commands of Cython's modules.
        if not re.search(r"UseCython|cython_cmake", error.message):
            location = f"{self._toolchain.relative(error.file)}:{error.line}"
            self.skipped_commands.setdefault(location, error.message[:160])

    @staticmethod
    def _identity(file: Path, line: int) -> str:
        """By the line's text, since repairs move its number."""
        text = file.read_bytes().split(b"\n")[line - 1]
        return f"{file} {text.strip()!r}"

    def _skip(self, file: Path, line: int, command: str) -> bool:
        """Returns whether the line held that command."""
        before = file.read_bytes()
        self._originals.setdefault(file, before)
        lines = before.split(b"\n")
        lines[line - 1] = _skipped_line(lines[line - 1], command)
        after = b"\n".join(lines)
        file.chmod(0o644)
        file.write_bytes(after)
        return after != before
