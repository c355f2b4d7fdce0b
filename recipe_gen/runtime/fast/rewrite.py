"""Rewrites a preprocessed file in place, with fixed paths and lean headers.

It is a program of its own, so that the passes of one file can be rewritten side by side.
"""

from __future__ import annotations

import gc
import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ..toolchain.environment import toolchain_folder
from . import origins, path_map, safe_text
from .safe_flags import NotKnownSafe

# The modes: lean for a device pass, lean for a host pass, or with the headers left whole.
DEVICE, HOST, WHOLE = "device", "host", "whole"
HOST_FILE = "host.ii"  # the only text that reaches the assembler

_LINE_MARKER = re.compile(r'(\n# \d+ ")([^\n]*)"')


class Text(NamedTuple):
    """A preprocessed file, as it is handed to a compiler."""

    digest: str
    size: int
    whole_size: int  # before lean headers
    lacks_bindings: bool
    gpu_variables: list[str]  # which the host pass must declare too
    files: dict[str, int]  # that were read for it, each with its origin


def _fix_line_markers(text: str, names: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The text with a path map applied, and the new name of each file by its real path."""
    new_names: dict[str, str] = {}

    def fix(marker: re.Match[str]) -> str:
        if marker[2] not in new_names:
            new_names[marker[2]] = path_map.apply(marker[2], names)
        return f'{marker[1]}{new_names[marker[2]]}"'

    text = _LINE_MARKER.sub(fix, "\n" + text)[1:]
    return text, {re.sub(r"\\(.)", r"\1", escaped): name for escaped, name in new_names.items()}


def _origins_by_new_name(new_names: Mapping[str, str], files: Mapping[str, int]) -> dict[str, int]:
    """If two files get one name, the origin that is closer to the project counts."""
    by_name: dict[str, int] = {}
    for path, name in new_names.items():
        origin = files.get(path, origins.PROJECT)
        by_name[name] = min(origin, by_name.get(name, origin))
    return by_name


def _rewrite(
    file: Path,
    mode: str,
    names: Mapping[str, str],
    library_folders: Mapping[str, int],
    keep: Collection[str],
) -> Text:
    text = os.fsdecode(file.read_bytes())
    safe_text.check_preprocessed(text)
    text, new_names = _fix_line_markers(text, names)
    paths = filter(os.path.isfile, new_names)
    files = {path: origins.origin_of(path, library_folders) for path in paths}
    whole_size, lacks_bindings = len(text), False
    gpu_variables: list[str] = []
    if mode != WHOLE and any(origin in origins.TRIMMED for origin in files.values()):
        from .lean import header_cache, trim  # whose patterns take long to compile

        with header_cache.HeaderCache(toolchain_folder().parent) as cache:
            file_origins = _origins_by_new_name(new_names, files)
            lean = trim.trim(text, file_origins, cache, is_device=mode == DEVICE, keep=keep)
        text, lacks_bindings, gpu_variables = lean
    if file.name == HOST_FILE:
        safe_text.check_assembly(text)
    data = os.fsencode(text)
    file.write_bytes(data)
    digest = hashlib.sha1(data).hexdigest()
    return Text(digest, len(text), whole_size, lacks_bindings, gpu_variables, files)


def main(file: str, mode: str, names: str, library_folders: str, *keep: str) -> None:
    """`names` is a path map, and like `library_folders` it is in JSON.

    FILE.json gets the Text, or a string that says why the file must be compiled as written.
    """
    gc.disable()
    result: Text | str
    try:
        result = _rewrite(
            Path(file), mode, json.loads(names), json.loads(library_folders), set(keep)
        )
    except NotKnownSafe as reason:
        result = str(reason)
    Path(f"{file}.json").write_text(json.dumps(result))
    os._exit(0)  # to free it all would take long


def read_result(file: str) -> Text:
    """What `main` has left for a file. Raises NotKnownSafe."""
    result = json.loads(Path(f"{file}.json").read_text())
    if isinstance(result, str):
        raise NotKnownSafe(result)
    return Text(*result)
