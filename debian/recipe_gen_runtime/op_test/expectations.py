"""What the `op_test` table of runtime.json expects of one variant."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..archs import parse
from ..gpucode.coverage import is_amd

RECORDED = "recorded"  # in place of targets: the build wrote its arch list into the package


def record_path(package: str) -> str:
    return f"share/recipe-gen/{package}.archs"


class _Label(NamedTuple):
    """A variant's label, such as "13.4", "13.4/linux-64", "None" or "rocm"."""

    major: str
    minor: int
    platform: str

    @classmethod
    def parse(cls, label: str) -> _Label:
        cuda, _, platform = label.partition("/")
        if release := re.fullmatch(r"(\d+)\.(\d+)", cuda):
            return cls(release[1], int(release[2]), platform)
        return cls(cuda, 0, platform)


def nearest_label(labels: Iterable[str], requested: str) -> str | None:
    """The latest label that is not after the requested one, in its major release and platform."""
    major, minor, platform = _Label.parse(requested)
    candidates = []
    for label in labels:
        parts = _Label.parse(label)
        if parts.major == major and parts.platform == platform and parts.minor <= minor:
            candidates.append(label)
    return max(candidates, key=_Label.parse, default=None)


def module_rows(table: Mapping[str, Any], label: str, output: str | None) -> list[dict[str, Any]]:
    """The rows of the modules that belong to this variant of this output."""
    backend = {"None": "cpu", "rocm": "rocm"}.get(label.partition("/")[0], "cuda")
    rows = []
    for row in table["modules"]:
        is_in_variant = row["variants"] in ("all", backend) and label in row.get("only", [label])
        is_in_output = row.get("output", output) == output
        if is_in_variant and is_in_output:
            rows.append(row)
    return rows


def module_targets(targets: list[str], module_archs: str | None) -> list[str]:
    """What is left of a variant's targets for a module that declares `archs`."""
    if not module_archs or not targets or is_amd(targets[0]):
        return targets
    return parse(" ".join(targets)).narrowed(module_archs).targets
