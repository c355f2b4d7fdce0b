"""Block-style YAML for conda-build, which applies selectors and Jinja before it parses.

A `Jinja` value is written bare. Any other text is written so that neither step can change it.
"""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.emitter import RoundTripEmitter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from recipe_gen.model.entries import Jinja

Section = dict[str, object]  # a YAML mapping; its values may also be Jinja or When

_YAML_KEYWORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
# It does not start like a number or with an indicator, and holds no brace, bracket or backslash.
_PLAIN_TEXT = re.compile(r"([a-z_/]|\.\.)[ -Z_a-z|]*", re.IGNORECASE | re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_SHORT_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n"}


@dataclass(frozen=True)
class When:
    """A value under a selector, or with none if that is empty."""

    value: object
    selector: str = ""


def _escaped(character: str) -> str:
    if character in _SHORT_ESCAPES:
        return _SHORT_ESCAPES[character]
    if character.isprintable() and character not in "{#":
        return character
    # YAML turns these escapes back into characters only after selectors and Jinja have run.
    code = ord(character)
    return f"\\x{code:02x}" if code < 256 else f"\\U{code:08x}"


class _Emitter(RoundTripEmitter):
    def choose_scalar_style(self) -> Any:
        """Keeps Jinja bare, though YAML itself would need it quoted."""
        style = super().choose_scalar_style()
        text = self.event.value
        is_jinja = self.event.style != '"' and ("{{" in text or text.startswith("("))
        return "" if is_jinja else style

    def write_double_quoted(self, text: Any, split: Any = True) -> None:
        """Always on one line, and with our own escapes."""
        escaped = "".join(_escaped(character) for character in text)
        self.write_indicator(f'"{escaped}"', True)


def _needs_quotes(text: str) -> bool:
    if text.lower() in _YAML_KEYWORDS or not _PLAIN_TEXT.fullmatch(text):
        return True
    if "#" in text or ": " in text or text.endswith((":", " ")):
        return True
    # The bot keeps the quotes when it replaces a hash, and the next one may look like a number.
    return bool(_SHA256.fullmatch(text))


def _is_empty(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(_is_empty(item) for item in value.values())
    return value is None or value == []


def _put(container: Any, key: str | int, item: object) -> None:
    """Stores an item in one of ruamel's containers, with its selector as a comment."""
    when = item if isinstance(item, When) else When(item)
    container[key] = _node(when.value)
    if when.selector:
        container.yaml_add_eol_comment(f"[{when.selector}]", key, column=0)


def _node(value: object) -> object:
    """The value in ruamel's own types."""
    if isinstance(value, Jinja):
        return value.text
    if isinstance(value, str):
        return DoubleQuotedScalarString(value) if _needs_quotes(value) else value
    if isinstance(value, Mapping):
        mapping = CommentedMap()
        for key, item in value.items():
            if not _is_empty(item):
                _put(mapping, key, item)
        return mapping
    if isinstance(value, list):
        sequence = CommentedSeq(value)
        for index, item in enumerate(value):
            _put(sequence, index, item)
        return sequence
    return value


def dump(sections: Mapping[str, object], between: str = "\n") -> str:
    """Leaves out keys that hold nothing, such as None or []. `between` parts the top-level keys."""
    yaml = YAML()
    yaml.Emitter = _Emitter
    yaml.width = 2**30  # never wrap, as a selector applies to one line
    yaml.indent(mapping=2, sequence=4, offset=2)
    stream = io.StringIO()
    yaml.dump(_node(sections), stream)
    text = re.sub(r" +# \[", "  # [", stream.getvalue())
    return re.sub(r"\n(?=\w)", "\n" + between, text)
