"""Block-style YAML for conda-build, which applies selectors and Jinja before it parses."""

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

# Text that is safe with no quotes: YAML 1.1 reads it as a string, and it holds no brace or bracket.
_PLAIN = re.compile(
    r"(?!(y|n|yes|no|on|off|true|false|null)\Z)([a-z_/]|\.\.)[ -Z_a-z|]*", re.I | re.A
)


@dataclass(frozen=True)
class When:
    """A value under a selector, or with none if that is empty."""

    value: Any
    selector: str


def _escape(character: str) -> str:
    if character in '"\\\n':
        return "\\n" if character == "\n" else f"\\{character}"
    # YAML turns these escapes back into characters only after selectors and Jinja have run.
    if character in "{#" or not character.isprintable():
        return f"\\x{ord(character):02x}" if ord(character) < 256 else f"\\U{ord(character):08x}"
    return character


class _Emitter(RoundTripEmitter):
    def choose_scalar_style(self) -> Any:
        is_jinja = self.event.style != '"' and re.search(r"\{\{|^\(", self.event.value)
        style = super().choose_scalar_style()
        return "" if is_jinja else style

    def write_double_quoted(self, text: Any, split: Any = True) -> None:
        self.write_indicator(f'"{"".join(map(_escape, text))}"', True)


def _is_empty(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_empty, value.values()))
    return value is None or value == []


def _node(value: Any) -> Any:
    if isinstance(value, Jinja):
        return value.text
    if isinstance(value, str):
        # A hash is always in quotes, which the bot then leaves around the next one.
        plain = _PLAIN.fullmatch(value) and not re.search(r"#|:( |\Z)| \Z|^[0-9a-f]{64}\Z", value)
        return value if plain else DoubleQuotedScalarString(value)
    if not isinstance(value, Mapping | list):
        return value
    node: Any = CommentedMap() if isinstance(value, Mapping) else CommentedSeq([None] * len(value))
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if _is_empty(item):
            continue
        node[key] = _node(item.value if isinstance(item, When) else item)
        if isinstance(item, When) and item.selector:
            node.yaml_add_eol_comment(f"[{item.selector}]", key, column=0)
    return node


def dump(sections: Mapping[str, Any], between: str = "\n") -> str:
    """Keys that hold nothing, such as None or an empty list, are left out."""
    yaml = YAML()
    yaml.Emitter = _Emitter
    yaml.width = 2**30  # a selector applies to one line
    yaml.indent(mapping=2, sequence=4, offset=2)
    stream = io.StringIO()
    yaml.dump(_node(sections), stream)
    text = re.sub(r" +# \[", "  # [", stream.getvalue())
    return re.sub(r"\n(?=\w)", "\n" + between, text)
