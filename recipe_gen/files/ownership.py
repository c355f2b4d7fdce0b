"""Decides which files on disk recipe-gen may replace or remove: those still as it wrote them.

A record beside the generated files names their package, and has a hash of each.
"""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import Any

from recipe_gen.errors import InputError
from recipe_gen.files import output
from recipe_gen.files.output import Changes, Layout

RECORD_VERSION = 1
# From a file's name and text to the part of it that nobody but its owner changes.
Filter = Callable[[str, str], str]


@dataclass(frozen=True)
class Record:
    """What was last written in a folder. Records with no version have no package and no hashes."""

    package: str | None = None
    hashes: Mapping[str, str] | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # all of it; empty if there is none


@dataclass(frozen=True)
class Comparison:
    """What it takes to bring a folder up to date."""

    changes: Changes
    hashes: dict[str, str]  # for the next record
    # Those of the changes that may cost someone's work:
    handwritten: list[Path]  # never generated
    edited: list[Path]  # not as recorded
    unrecorded: list[Path]  # generated, in a folder with no hashes
    # Starters that have been edited, and the new text that they do not get.
    kept: Changes


def damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged. Restore it, or else make the manifest and the recipe agree on the "
        "version, build number and source, and delete it."
    )


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def read_record(path: Path) -> Record:
    if not path.exists():
        return Record()
    try:
        fields = dict(json.loads(path.read_bytes()))
        if "record_version" not in fields:
            return Record(fields=fields)
        if fields["record_version"] > RECORD_VERSION:
            raise InputError(f"{path} was written by a newer recipe-gen. Upgrade recipe-gen.")
        record = Record(fields["package"], dict(fields["files"]), fields)
        if not all(map(_is_inside, fields["files"])):
            raise damaged(path)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise damaged(path) from None
    return record


def hashes_in(record: Record, key: str) -> dict[str, str]:
    """A further table of hashes in a record. Names that lead out of its folder do not count."""
    table = record.fields.get(key)
    if not isinstance(table, dict):
        return {}
    return {name: value for name, value in table.items() if _is_inside(name)}


def record_content(
    package: str | None, hashes: Mapping[str, str], more: Mapping[str, Any]
) -> bytes:
    fields = {
        "notice": f"{output.MARK}, to tell its own files from edited ones. Commit it.",
        "record_version": RECORD_VERSION,
        "package": package,
        **more,
        "files": dict(sorted(hashes.items())),
    }
    return (output.json_text(fields) + "\n").encode()


def hash_of(text: str) -> str:
    """An editor or git may have changed the line ends, or added a BOM. That is no edit."""
    plain = text.removeprefix("\ufeff").replace("\r\n", "\n")
    return hashlib.sha256(output.encode(plain)).hexdigest()


@functools.cache
def _released_hashes() -> dict[str, list[str]]:
    """The carried modules as the releases that recorded no hashes wrote them.

    Their data files differ from project to project, so those are listed with no hash.
    """
    return dict(json.loads(resources.files(__package__).joinpath("released.json").read_bytes()))


def _is_released_module(name: str, text: str) -> bool:
    folder_and_file = "/".join(name.split("/")[-2:])
    return hash_of(text)[:16] in _released_hashes().get(folder_and_file, ())


def _earlier_files(folder: Path, layout: Layout, record: Record) -> Iterator[str]:
    """The names of the files that an earlier render may have written. Never a user's copy."""
    for name in layout.occasional:
        if output.is_generated(output.read(layout.path(folder, name))):
            yield name
    if record.hashes is not None:
        yield from record.hashes
        return
    for released_folder in layout.released_folders:
        for path in sorted((folder / released_folder).glob("*.*")):
            is_known = f"{path.parent.name}/{path.name}" in _released_hashes()
            if is_known and output.is_generated(output.read(path)):
                yield f"{released_folder}/{path.name}"


def _is_up_to_date(name: str, on_disk: str | None, wanted: str | None) -> bool:
    if on_disk and name.endswith(".bat"):  # in a feedstock, git gives these Windows' line ends
        return on_disk.replace("\r\n", "\n") == wanted
    return on_disk == wanted


def compare(
    folder: Path,
    layout: Layout,
    record: Record,
    files: Mapping[str, str],
    owned_part: Filter = lambda name, text: text,
) -> Comparison:
    recorded = record.hashes or {}
    hashes = {
        name: hash_of(owned_part(name, text))
        for name, text in files.items()
        if name not in layout.shared
    }
    obsolete = [
        name for name in _earlier_files(folder, layout, record) if name not in layout.starters
    ]
    result = Comparison({}, hashes, [], [], [], {})
    for name, wanted in {**dict.fromkeys(obsolete), **files}.items():
        path = layout.path(folder, name)
        on_disk = output.read(path)
        if _is_up_to_date(name, on_disk, wanted):
            continue
        content = None if wanted is None else output.encode(wanted)
        if (
            on_disk is None
            or name in layout.shared
            or hash_of(owned_part(name, on_disk)) in (recorded.get(name), hashes.get(name))
            or _is_released_module(name, on_disk)
        ):
            result.changes[path] = content
        elif name in layout.starters:
            if hashes[name] != recorded.get(name):  # so that each change is reported once
                result.kept[path] = content
        else:
            result.changes[path] = content
            # The runtime's files and copied ones have no mark, so only the record knows them.
            is_known_without_mark = name in recorded and not output.is_generated(wanted)
            if not (output.is_generated(on_disk) or is_known_without_mark):
                result.handwritten.append(path)
            elif record.hashes is None:
                result.unrecorded.append(path)
            else:
                result.edited.append(path)
    return result


def combine(main: Comparison, *others: Comparison) -> Comparison:
    """One that has the changes of all. The hashes are those for the record of `main`."""
    parts = [main, *others]
    return Comparison(
        changes={path: content for part in parts for path, content in part.changes.items()},
        hashes=main.hashes,
        handwritten=[path for part in parts for path in part.handwritten],
        edited=[path for part in parts for path in part.edited],
        unrecorded=[path for part in parts for path in part.unrecorded],
        kept={path: content for part in parts for path, content in part.kept.items()},
    )


def refuse_to_lose_work(folder: Path, comparison: Comparison, cure: str) -> None:
    """`cure` says how to have the files overwritten all the same."""
    if comparison.handwritten:
        path = comparison.handwritten[0]
        raise InputError(f"{path} exists and recipe-gen did not generate it. Move it, or {cure}.")
    if comparison.edited:
        names = ", ".join(os.path.relpath(path, folder) for path in comparison.edited)
        difference = output.diff(folder, {p: comparison.changes[p] for p in comparison.edited})
        raise InputError(
            f"{names} changed after recipe-gen wrote it, so nothing was written.\n{difference}\n"
            f"Carry over what you want to keep. Then undo the edit, or {cure}."
        )


def backups(folder: Path, layout: Layout, comparison: Comparison) -> Changes:
    """A copy of each replaced file that may or may not have been edited."""
    if not comparison.unrecorded:
        return {}
    names = (layout.backup if n == 1 else f"{layout.backup}-{n}" for n in itertools.count(1))
    backup = next(folder / name for name in names if not _holds_files(folder / name))
    return {backup / path.relative_to(folder): path.read_bytes() for path in comparison.unrecorded}


def _holds_files(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))


def notes(folder: Path, comparison: Comparison, copies: Changes) -> Iterator[str]:
    """What the user should know of a change. To be made before it, and shown after."""
    for path, content in comparison.kept.items():
        yield f"Kept your {path}. Written anew from the manifest, it would change like this:"
        yield output.diff(folder, {path: content})
    if copies:
        yield (
            "This folder has no record of what was generated, so edits to its files cannot be "
            "seen. Carry over any that you made from these copies, and then delete them:"
        )
        yield from (f"  {path}" for path in copies)
