"""The lines of a draft. Whatever a project's files say stays text, less URLs' credentials."""

from typing import Any

import tomlkit

from recipe_gen.urls import hide_credentials

WIDTH = 100


def comment(text: str) -> str:
    return "# " + "".join(c if c.isprintable() else " " for c in hide_credentials(text))


def _item(value: Any) -> Any:
    if isinstance(value, dict):
        (table := tomlkit.inline_table()).update(value)
        return table
    if isinstance(value, list):
        (array := tomlkit.array()).extend(map(_item, value))
        return array
    return tomlkit.item(hide_credentials(value) if isinstance(value, str) else value)


def pair(key: str, value: Any, note: str = "") -> str:
    item = _item(value)
    if isinstance(value, list):
        item.multiline(len(key) + len(item.as_string()) + 3 > WIDTH)
    line = f"{tomlkit.key(key).as_string()} = {item.as_string()}"
    return f"{line}  {comment(note)}" if note else line


def only(condition: str, values: list[str]) -> list[Any]:
    """As entries of a list."""
    return [{"if": condition, "then": values if values[1:] else values[0]}] if values else []
