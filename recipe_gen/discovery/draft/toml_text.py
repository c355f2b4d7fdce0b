"""Lines of TOML. Text from a project's files is always quoted, and loses any URL's credentials."""

from typing import Any

import tomlkit

from recipe_gen.urls import hide_credentials

WIDTH = 100


def comment(text: str) -> str:
    printable = (char if char.isprintable() else " " for char in hide_credentials(text))
    return "# " + "".join(printable)


def _item(value: Any) -> Any:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update(value)
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_item, value))
        return array
    return tomlkit.item(hide_credentials(value) if isinstance(value, str) else value)


def pair(key: str, value: object, note: str = "") -> str:
    """key = value  # note"""
    item = _item(value)
    if isinstance(value, list):
        item.multiline(len(f"{key} = {item.as_string()}") > WIDTH)
    line = f"{tomlkit.key(key).as_string()} = {item.as_string()}"
    return f"{line}  {comment(note)}" if note else line


def only_if(condition: str, values: list[str]) -> list[object]:
    """The entries of a list that make these values conditional."""
    if not values:
        return []
    return [{"if": condition, "then": values[0] if len(values) == 1 else values}]
