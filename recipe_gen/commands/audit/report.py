"""The report: one versioned record, which is also the JSON, and its two printed forms."""

import collections
import dataclasses
import fnmatch
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

from recipe_gen.binaries.binary import Binary
from recipe_gen.binaries.elf import READS_AVX
from recipe_gen.binaries.facts import Package
from recipe_gen.binaries.gpu import Loose
from recipe_gen.commands.audit import coverage, rules
from recipe_gen.commands.audit.finding import Finding, Unchecked
from recipe_gen.commands.audit.promises import Promises, dispatched, modules_of

if TYPE_CHECKING:
    from recipe_gen.model.manifest import Waiver

VERSION = 1
Report = dict[str, Any]


def _module(holder: Binary | Loose, gpus: list[str], excused: list[str]) -> dict[str, Any]:
    units = holder.fatbins
    cells = dict(
        zip(map(coverage.name_of, gpus), coverage.of_binary(units, gpus, excused), strict=True)
    )
    return {
        "file": holder.name,
        "fatbins": len(units),
        "kernels": len(frozenset().union(*(unit.kernels for unit in units))),
        "targets": coverage.ordered({target for unit in units for target in unit.targets}),
        "gpus": {name: {"runs": runs, "fatbins": count} for name, (runs, count) in cells.items()},
    }


def record(rule: str, finding: Finding, waivers: Sequence["Waiver"]) -> dict[str, Any]:
    fitting = (w for w in waivers if w.rule == rule and fnmatch.fnmatch(finding.file, w.file))
    reason = next((waiver.reason for waiver in fitting), None)
    return {"rule": rule, **dataclasses.asdict(finding), "waived": reason}


def is_ok(findings: Sequence[dict[str, Any]]) -> bool:
    return not any(f["severity"] == "error" and not f["waived"] for f in findings)


def build(package: Package, promises: Promises, waivers: Sequence["Waiver"]) -> Report:
    results = list(rules.judge(package, promises))
    findings = [record(rule, f, waivers) for rule, f in results if isinstance(f, Finding)]
    left = [result.sentence for _, result in results if isinstance(result, Unchecked)]
    left = [text.removesuffix(" Pass --prefix." * package.is_for_windows) for text in left]
    units = [unit for holder in package.holders for unit in holder.fatbins]
    findings.sort(key=lambda finding: (bool(finding["waived"]), finding["severity"]))
    gpus = coverage.shown({target for unit in units for target in unit.images})
    unchecked = {
        "archs: none were promised. Pass --arch or --manifest.": units and not promises.targets,
        "modules and functions: none were declared. Pass --manifest.": not promises.modules,
        "pins: there is no package metadata.": not package.metadata,
        "AVX: iced-x86 is not installed. Run `pip install iced-x86`.": not READS_AVX,
    }
    return {
        "audit_version": VERSION,
        "package": package.title,
        "ok": is_ok(findings),
        "promised_targets": promises.targets,
        "modules": [
            _module(binary, gpus, dispatched(modules_of(binary, package, promises)))
            for binary in package.binaries
        ],
        "loose_files": [_module(loose, gpus, []) for loose in package.loose],
        "findings": findings,
        "not_checked": [what for what, holds in unchecked.items() if holds] + left,
    }


def _grid(report: Report) -> tuple[list[str], list[tuple[str, list[tuple[str, str]]]]]:
    """The GPUs' names, and for each module with GPU code its name and (coverage, label) cells."""
    modules = [m for m in report["modules"] + report["loose_files"] if m["fatbins"]]
    shared = os.path.commonpath([os.path.dirname(m["file"]) for m in modules] or [""])
    rows = []
    for module in modules:
        name = re.sub(
            r"\.(cpython-[^/]*\.so|cp3[^/]*\.pyd)$",
            "",
            module["file"].removeprefix(shared).lstrip("/"),
        )
        cells = []
        for cell in module["gpus"].values():
            is_partial = cell["runs"] != coverage.NATIVE and cell["fatbins"] < module["fatbins"]
            part = f" {cell['fatbins']}/{module['fatbins']}" if is_partial else ""
            cells.append((cell["runs"], cell["runs"] + part))
        rows.append((name, cells))
    return list(modules[0]["gpus"]) if modules else [], rows


def _summary(report: Report) -> str:
    kinds = ["waived" if f["waived"] else f["severity"] for f in report["findings"]]
    counts = {kind: kinds.count(kind) for kind in ("error", "warning", "waived")}
    parts = [f"{n} {kind}{'s' * (n > 1 and kind != 'waived')}" for kind, n in counts.items() if n]
    with_code = sum(bool(module["fatbins"]) for module in report["modules"])
    loose = ", and in loose files" * bool(report["loose_files"])
    verdict = ", ".join(parts) or "No findings"
    return f"GPU code in {with_code} of {len(report['modules'])} native files{loose}. {verdict}."


def _holdings(report: Report) -> list[str]:
    lists = collections.Counter(
        " ".join(m["targets"]) for m in report["modules"] + report["loose_files"] if m["targets"]
    )
    return [f"Found in {count}: {targets}" for targets, count in lists.most_common()]


def paragraph(finding: dict[str, Any]) -> Iterator[str]:
    yield ""
    kind = "waived" if finding["waived"] else finding["severity"]
    yield f"{kind} [{finding['rule']}] {finding['file']}"
    for key in ("waived",) if finding["waived"] else ("evidence", "affects", "cure"):
        label = f"  {key.capitalize()}:".ljust(12)
        yield from textwrap.wrap(
            label + finding[key],
            100,
            subsequent_indent=" " * 12,
            break_long_words=False,
            break_on_hyphens=False,
        )


def _lines(report: Report) -> Iterator[str]:
    yield report["package"]
    if report["promised_targets"]:
        yield f"Promised: {' '.join(report['promised_targets'])}"
    yield from _holdings(report)
    gpus, rows = _grid(report)
    table = [["", *gpus], *([name, *(label for _, label in cells)] for name, cells in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    if rows:
        yield ""
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    for finding in report["findings"]:
        yield from paragraph(finding)
    yield ""
    yield from (f"Not checked: {what}" for what in report["not_checked"])
    yield _summary(report)


def printable(lines: Iterable[str]) -> str:
    """File names come from the package, so they may not steer the terminal."""
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def text(report: Report) -> str:
    return printable(_lines(report))


def page(report: Report) -> str:
    import jinja2

    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    gpus, rows = _grid(report)
    more = {"gpus": gpus, "rows": rows, "summary": _summary(report), "holdings": _holdings(report)}
    return str(template.render(report | more))
