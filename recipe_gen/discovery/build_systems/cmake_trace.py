"""Reads CMake's trace, for what its File API leaves out: packages and downloads."""

import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recipe_gen.discovery.findings import Configured
from recipe_gen.model import toolkits

_REMOTE_KEYS = ("URL", "GIT_REPOSITORY", "GITHUB_REPOSITORY", "DOWNLOAD")
_FETCHING = re.compile(
    r"fetchcontent_(declare|populate)|externalproject_add|file|cpm\w+|\w+_cpm_\w+"
)
Command = tuple[str, list[str], str]  # its name, its arguments and its place


def rows(trace: Path, root: Path) -> Iterator[dict[str, Any]]:
    """The commands of the project and of the stand-ins."""
    marks = (json.dumps(str(root), ensure_ascii=False)[:-1], "stand_ins.cmake")
    with trace.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.endswith("\n") and any(mark in line.rpartition('"file":')[2] for mark in marks):
                yield json.loads(line)


def commands(trace: Path, root: Path) -> Iterator[Command]:
    for row in rows(trace, root):
        name, arguments = row["cmd"].lower(), row["args"]
        if name == "_skipped":
            name, arguments = arguments[0].lower(), arguments[1:]
            name = "_pretended" if name == "find_package" and "REQUIRED" in arguments else name
        yield name, arguments, f"{os.path.relpath(row['file'], root)}:{row['line']}"


def note(found: Configured, traced: list[Command]) -> None:
    libraries = {link.lower() for library in toolkits.libraries() for link in library.links}
    used = {
        w.lower() for name, words, _ in traced if re.search("makeav|populate", name) for w in words
    }
    for name, words, place in traced:
        remote = (word for key, word in itertools.pairwise(words) if key in _REMOTE_KEYS)
        url = next(
            (w for w in [*remote, *words[:1]] if re.match(r"(?!file)\w+://|git@|g[hl]:", w)), ""
        )
        if name in ("_found", "_pretended") or (
            name == "fetchcontent_declare" and "FIND_PACKAGE_ARGS" in words
        ):
            found.packages.append(words[0])
            found.unmet += [words[0]] * (words[0].lower() in libraries)
        elif name == "_done_without":
            found.wishes.append(words[0])
        elif name == "fetchcontent_declare" and words[0].lower() not in used:
            continue
        elif _FETCHING.fullmatch(name) and (url or "GITHUB_REPOSITORY" in words):
            found.downloads.append(f"{place} {url or words[words.index('GITHUB_REPOSITORY') + 1]}")
        elif name == "execute_process" and (
            call := re.search(
                r"git\S* clone.*|pip install.*|conan\S* install|\b(curl|wget) .*", " ".join(words)
            )
        ):
            found.downloads.append(f"{place} {call[0][:100]}")
        elif name == "cmake_minimum_required" and (
            release := re.search(r"(\d+)\.(\d+)[.\d]*$", words[1])
        ):
            found.needs_old_cmake |= (int(release[1]), int(release[2])) < (3, 5)


def fetched_instead(traced: list[Command]) -> set[str]:
    """The packages that it looked for, and downloads for want of them."""
    note(found := Configured(), traced)
    urls = " ".join(download.partition(" ")[2] for download in found.downloads).lower()
    return {name for name in found.wishes if f"/{name.lower().rstrip('0123456789')}" in urls}
