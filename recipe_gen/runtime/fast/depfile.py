"""Writes the dependency file that a compiler would write for -MD."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..cmdline.calls import Option, has, values

_REQUESTS = (
    *("-MD", "-MMD"),
    *("--generate-dependencies-with-compile", "--generate-nonsystem-dependencies-with-compile"),
)
_PHONY_TARGETS = ("-MP", "--generate-dependency-targets")
FLAGS = (*_REQUESTS, *_PHONY_TARGETS, "-MF", "-MT", "-MQ")


def _escape(path: str) -> str:
    return re.sub(r"([ #])", r"\\\1", path).replace("$", "$$")


def write_if_requested(call: Sequence[Option], output: str, files: Iterable[str]) -> None:
    """`files` are all that were read, with the source first."""
    if not has(call, *_REQUESTS):
        return
    targets = values(call, "-MT") + [_escape(target) for target in values(call, "-MQ")]
    dependencies = [_escape(file) for file in files]
    text = " ".join(targets or [_escape(output)]) + ": " + " \\\n ".join(dependencies) + "\n"
    if has(call, *_PHONY_TARGETS):
        text += "".join(f"{header}:\n" for header in dependencies[1:])
    paths = values(call, "-MF")
    path = paths[-1] if paths else os.path.splitext(output)[0] + ".d"
    Path(path).write_bytes(os.fsencode(text))
