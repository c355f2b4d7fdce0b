"""The lists of files in a package's own metadata."""

import csv
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# A RECORD at any other depth belongs to a vendored copy, which may have been trimmed on purpose.
_RECORD = re.compile(
    r"(?P<site>((usr/)?[Ll]ib(64)?/(python[^/]+/)?)?(site|dist)-packages/|)[^/]+\.dist-info/RECORD"
)
FILES = re.compile(rf"info/(paths\.json|files)|DEBIAN/(md5sums|conffiles)|{_RECORD.pattern}")


class FileList(NamedTuple):
    source: str  # the file that holds the list
    paths: list[str]  # from the package's root

    @property
    def is_record(self) -> bool:
        return self.source.endswith("/RECORD")


def _paths_in_record(text: str, site: str) -> Iterator[str]:
    """Without bytecode and scripts, which installers make, move and remove as they like."""
    for row in csv.reader(text.splitlines()):
        if not row or not row[0]:
            continue
        path = posixpath.normpath(row[0].replace("\\", "/"))
        if "__pycache__/" not in path and not path.startswith(("../", "/")):
            yield site + path


def _paths(name: str, text: str) -> list[str]:
    if record := _RECORD.fullmatch(name):
        return list(_paths_in_record(text, record["site"]))
    if name == "info/paths.json":
        entries = json.loads(text)["paths"]
        return [str(entry["_path"]) for entry in entries if entry.get("path_type") != "directory"]
    lines = [line for line in text.splitlines() if line.strip()]
    if name == "DEBIAN/md5sums":
        return [line.split(maxsplit=1)[-1].removeprefix("*").removeprefix("./") for line in lines]
    if name == "DEBIAN/conffiles":  # a line that starts with a flag names a file to be removed
        return [line.strip().removeprefix("/") for line in lines if line.startswith("/")]
    return [line.replace("\\", "/") for line in lines]


def parse(texts: Mapping[str, str]) -> list[FileList]:
    """From those of a package's files that match FILES."""
    try:
        return [FileList(name, _paths(name, text)) for name, text in sorted(texts.items())]
    except csv.Error as error:
        raise ValueError(f"a RECORD is not CSV: {error}") from None
