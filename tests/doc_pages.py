"""Reads the repository's Markdown pages."""

import re
from dataclasses import dataclass

_FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class CodeBlock:
    language: str
    text: str


def code_blocks(page):
    return [CodeBlock(*match) for match in _FENCED_BLOCK.findall(page.read_text())]


def prose(page):
    """The page without its code blocks."""
    return _FENCED_BLOCK.sub("", page.read_text())
