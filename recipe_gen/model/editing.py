"""Changes values in a manifest's text, and leaves its comments and layout as they are."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from recipe_gen.model import loading

# A key that is absent is not added only to state its default.
_DEFAULTS = {"build-number": 0}


def _update(table: MutableMapping[str, object], values: Mapping[str, object]) -> None:
    """Leaves a value that is already right alone, and so in the user's spelling."""
    for key, value in values.items():
        if table.get(key, _DEFAULTS.get(key)) != value:
            table[key] = value


def edited(
    text: str,
    package: Mapping[str, object],
    sources: Mapping[int, Mapping[str, str]],
    matrix: Mapping[str, object] | None = None,
) -> str:
    """Sets keys in [package], in the sources with these indexes, and in [matrix]."""
    import tomlkit  # slow to import, and most renders edit nothing

    document: Any = tomlkit.parse(loading.normalized(text))
    _update(document["package"], package)
    source_tables = document["source"]
    if not isinstance(source_tables, list):
        source_tables = [source_tables]
    for index, values in sources.items():
        _update(source_tables[index], values)
    if matrix:
        _update(document.setdefault("matrix", tomlkit.table()), matrix)

    result = tomlkit.dumps(document)
    if "\r\n" in text:
        result = result.replace("\n", "\r\n")
    if text.startswith(loading.BOM):
        result = loading.BOM + result
    return result
