"""Reads CMake's trace, for what its File API leaves out: packages, downloads and scripts."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from recipe_gen.discovery.results import cuda_link_names

_URL_KEYWORDS = ("URL", "GIT_REPOSITORY", "GITHUB_REPOSITORY", "DOWNLOAD")
_REMOTE_URL = re.compile(r"(?!file)\w+://|git@|g[hl]:")
_DOWNLOAD_COMMAND = re.compile(
    r"fetchcontent_(declare|populate)|externalproject_add|file|cpm\w+|\w+_cpm_\w+"
)
_DOWNLOAD_PROGRAM = re.compile(r"git\S* clone.*|pip install.*|conan\S* install|\b(curl|wget) .*")
_OLDEST_POLICY = (3, 5)  # CMake 4 refuses a project that asks for an older version


class Command(NamedTuple):
    name: str  # in lower case
    arguments: list[str]
    file: str  # relative to the project's root
    line: int
    is_top_level: bool  # not inside a function or another file's include
    spelling: str  # of its name in the script


def _command(row: str, root: Path) -> Command:
    fields = json.loads(row)
    name, arguments = fields["cmd"].lower(), fields["args"]
    if name == "_skipped":  # cmake_repairs.py has put this call in place of the real one
        name, arguments = arguments[0].lower(), arguments[1:]
        if name == "find_package" and "REQUIRED" in arguments:
            name = "_pretended"
    file = os.path.relpath(fields["file"], root)
    return Command(name, arguments, file, fields["line"], fields["frame"] == 1, fields["cmd"])


def read(trace: Path, root: Path) -> list[Command]:
    """The commands of the project and of stand_ins.cmake. CMake's own are not even parsed."""
    project_prefix = json.dumps(str(root), ensure_ascii=False).removesuffix('"')
    commands = []
    with trace.open(encoding="utf-8", errors="replace") as rows:
        for row in rows:
            file = row.rpartition('"file":')[2]
            is_complete = row.endswith("\n")
            if is_complete and (project_prefix in file or "stand_ins.cmake" in file):
                commands.append(_command(row, root))
    return commands


def scripts(commands: Sequence[Command]) -> list[str]:
    return sorted({command.file for command in commands if not command.file.startswith("..")})


def _requires_package(command: Command) -> bool:
    if command.name == "fetchcontent_declare":
        return "FIND_PACKAGE_ARGS" in command.arguments
    return command.name in ("_found", "_pretended")


def required_packages(commands: Sequence[Command]) -> list[str]:
    return [command.arguments[0] for command in commands if _requires_package(command)]


def cuda_libraries_among(packages: Sequence[str]) -> list[str]:
    libraries = {name.lower() for name in cuda_link_names()}
    return [package for package in packages if package.lower() in libraries]


def optional_packages(commands: Sequence[Command]) -> list[str]:
    return [command.arguments[0] for command in commands if command.name == "_done_without"]


def _download_source(command: Command) -> str | None:
    """The URL that a command fetches, or the command line with which it does."""
    arguments = command.arguments
    if command.name == "execute_process":
        match = _DOWNLOAD_PROGRAM.search(" ".join(arguments))
        return match[0][:100] if match else None
    if not _DOWNLOAD_COMMAND.fullmatch(command.name):
        return None
    values = [value for key, value in itertools.pairwise(arguments) if key in _URL_KEYWORDS]
    for value in [*values, *arguments[:1]]:
        if _REMOTE_URL.match(value):
            return value
    if "GITHUB_REPOSITORY" in arguments:
        return arguments[arguments.index("GITHUB_REPOSITORY") + 1]
    return None


def downloads(commands: Sequence[Command]) -> list[str]:
    """Each as "FILE:LINE URL"."""
    populated: set[str] = set()
    for command in commands:
        if "makeavailable" in command.name or "populate" in command.name:
            populated.update(argument.lower() for argument in command.arguments)
    lines = []
    for command in commands:
        is_declaration = command.name == "fetchcontent_declare"
        is_unused = is_declaration and command.arguments[0].lower() not in populated
        if is_unused or _requires_package(command):
            continue
        if source := _download_source(command):
            lines.append(f"{command.file}:{command.line} {source}")
    return lines


def downloaded_packages(commands: Sequence[Command]) -> set[str]:
    """The optional packages that the project downloads because it did not find them."""
    urls = " ".join(line.partition(" ")[2] for line in downloads(commands)).lower()
    return {
        package
        for package in optional_packages(commands)
        if "/" + package.lower().rstrip("0123456789") in urls
    }


def needs_old_cmake(commands: Sequence[Command]) -> bool:
    for command in commands:
        if command.name != "cmake_minimum_required":
            continue
        version = re.search(r"(\d+)\.(\d+)[.\d]*$", command.arguments[1])
        if version and (int(version[1]), int(version[2])) < _OLDEST_POLICY:
            return True
    return False
