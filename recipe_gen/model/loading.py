"""Finds, reads and validates a manifest, and turns pydantic's errors into messages."""

import difflib
import re
import typing
from pathlib import Path
from typing import Any

import pydantic
import tomli
from pydantic_core import ErrorDetails

from recipe_gen.errors import InputError
from recipe_gen.model.entries import ItemError
from recipe_gen.model.manifest import FILE_NAME, VERSION, Manifest

BOM = "\ufeff"
_MAX_BYTES = 2**20
_MAX_ERRORS_SHOWN = 5
_UNKNOWN_KEY = "extra_forbidden"  # pydantic's name for that error

Location = tuple[int | str, ...]  # the keys and list indexes that lead to a value


def _allowed_keys(location: Location) -> list[str]:
    """The keys of the table at this location."""
    table: Any = Manifest
    for step in location:
        if isinstance(step, int):
            (table,) = typing.get_args(table)  # the type of the list's items
        else:
            types_by_key = {field.alias: field.annotation for field in table.model_fields.values()}
            table = types_by_key[step]
    return [field.alias for field in table.model_fields.values()]


def _key_name(location: Location) -> str:
    """As in modules[0].name."""
    name = ""
    for step in location:
        if isinstance(step, int):
            name += f"[{step}]"
        elif not re.fullmatch(r"str|.*\[.*\]", step):  # pydantic also names a union's members
            name += f".{step}"
    # Most manifests have one [source], which is validated as a list of one.
    return name.removeprefix(".").replace("source[0]", "source")


def _unknown_key_hint(location: Location) -> str:
    allowed = _allowed_keys(location[:-1])
    similar = difflib.get_close_matches(str(location[-1]).lower(), allowed, n=1)
    if similar:
        return f"Did you mean `{similar[0]}`?"
    return f"Expected one of {', '.join(allowed)}."


def _message(error: ErrorDetails) -> str:
    key, kind, value = _key_name(error["loc"]), error["type"], error["input"]
    if kind == _UNKNOWN_KEY:
        return f"`{key}` is not a known key. {_unknown_key_hint(error['loc'])}"
    if kind == "missing":
        return f"`{key}` is missing"
    if kind == "value_error":  # from one of our validators, whose message follows the key
        reason = error["ctx"]["error"]
        if isinstance(reason, ItemError):
            key += reason.path
        return f"`{key}` {reason}" if key else str(reason)
    if kind in ("string_type", "dict_type") and isinstance(value, int | float):
        return f"`{key}` is not text. Put it in quotes: as a number, 3.10 would be 3.1."
    return f"`{key}` is {str(value)[:60]!r}. {error['msg']}."


def _messages(failure: pydantic.ValidationError) -> list[str]:
    # A misspelt key also makes the right one missing, so unknown keys come first.
    errors = sorted(failure.errors(), key=lambda error: error["type"] != _UNKNOWN_KEY)
    return list(dict.fromkeys(_message(error) for error in errors[:_MAX_ERRORS_SHOWN]))


def find(project: Path) -> Path | None:
    """The manifest, given either itself or its project's folder."""
    if project.is_file():
        return project
    # A feedstock that came through staged-recipes has its manifest in recipe/.
    for path in (project / FILE_NAME, project / "recipe" / FILE_NAME):
        if path.is_file():
            return path
    return None


def locate(project: Path) -> Path:
    """As `find`, but the manifest must exist."""
    path = find(project)
    if path is None:
        expected = project / FILE_NAME if project.is_dir() else project
        raise InputError(
            f"no manifest at {expected}. Name a {FILE_NAME}, or the folder that holds one."
        )
    return path


def text_of(path: Path) -> str:
    """Keeps any BOM and the line ends, so that an edited manifest is written back with them."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for a manifest.")
    try:
        return path.read_bytes().decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None


def normalized(text: str) -> str:
    """With no BOM and with Unix line ends, as a TOML parser needs it."""
    return re.sub(r"\r\n?", "\n", text.removeprefix(BOM))


def parse(text: str, path: Path) -> Manifest:
    """`path` is only for messages."""
    try:
        document = tomli.loads(normalized(text))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    version = document.get("manifest-version", VERSION)
    if version != VERSION:
        raise InputError(
            f"{path} has manifest-version {version!r}, and this recipe-gen reads {VERSION}. "
            "Correct it, or upgrade recipe-gen."
        )
    try:
        return Manifest.model_validate(document)
    except pydantic.ValidationError as failure:
        raise InputError(f"{path}: " + "\n  ".join(_messages(failure))) from None


def load(path: Path) -> Manifest:
    return parse(text_of(path), path)
