"""What runtime.json promises for one variant."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..archs import parse

RECORDED = "recorded"  # in place of targets: the build wrote its arch list into the package


def record_path(package: str) -> str:
    return f"share/recipe-gen/{package}.archs"


def serving(labels: Iterable[str], asked: str) -> str | None:
    """The variant for "13.4" or "13.4/linux-64": the nearest at or before it in its major."""

    def split(label: str) -> tuple[str, int, str]:
        cuda, _, rest = label.partition("/")
        match = re.fullmatch(r"(\d+)\.(\d+)", cuda)
        return (match[1], int(match[2]), rest) if match else (cuda, 0, rest)

    major, minor, rest = split(asked)
    near = [label for label in labels if split(label)[::2] == (major, rest)]
    return max((label for label in near if split(label)[1] <= minor), key=split, default=None)


def modules(expected: Mapping[str, Any], label: str, output: str | None) -> list[dict[str, Any]]:
    backend = {"None": "cpu", "rocm": "rocm"}.get(label.partition("/")[0], "cuda")
    return [
        module
        for module in expected["modules"]
        if module["variants"] in ("all", backend) and label in module.get("only", [label])
        if module.get("output", output) == output
    ]


def narrowed(targets: list[str], module_archs: str | None) -> list[str]:
    """A variant's targets, for a module that has archs of its own."""
    if not (module_archs and targets) or targets[0].startswith("gfx"):
        return targets
    return parse(" ".join(targets)).narrowed(module_archs).targets
