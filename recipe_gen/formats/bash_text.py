"""Users' text as words of a shell script."""

import re

from recipe_gen.model.entries import Expand


def escaped(value: str | Expand) -> str:
    """For use between double quotes."""
    if isinstance(value, str):
        return re.sub(r'([\\"$`])', r"\\\1", value)
    return "".join(
        escaped(part) if isinstance(part, str) else _variable(*part) for part in value.parts()
    )


def _variable(name: str, default: str | None) -> str:
    return f"${{{name}}}" if default is None else f"${{{name}:-{default}}}"
