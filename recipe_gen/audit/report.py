"""The report: one versioned record, which is also the JSON, and its two printed forms."""

import collections
import dataclasses
import fnmatch
import os
import posixpath
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

from recipe_gen.audit import coverage, rules
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.elf import READS_AVX
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.gpu import Loose
from recipe_gen.audit.finding import Finding, Unchecked, counted
from recipe_gen.audit.promises import Promises, dispatched
from recipe_gen.urls import hide_credentials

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


def _without_credentials(value: Any) -> Any:
    """Any text from a package may hold a URL: a search path, a requirement, a listed file."""
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_credentials(item) for item in value]
    return hide_credentials(value) if isinstance(value, str) else value


def record(rule: str, finding: Finding, waivers: Sequence["Waiver"]) -> dict[str, Any]:
    fitting = (w for w in waivers if w.rule == rule and fnmatch.fnmatch(finding.file, w.file))
    reason = next((waiver.reason for waiver in fitting), None)
    return {"rule": rule, **_without_credentials(dataclasses.asdict(finding)), "waived": reason}


def is_ok(findings: Sequence[dict[str, Any]]) -> bool:
    return not any(f["severity"] == "error" and not f["waived"] for f in findings)


def _examined(package: Package) -> dict[str, int]:
    return {
        "packages": int(package.metadata is not None),
        "files": sum(not name.endswith("/") for name in package.files),
        "native_files": len(package.binaries),
        "listed_files": len({path for each in package.file_lists for path in each.paths}),
    }


def build(package: Package, promises: Promises, waivers: Sequence["Waiver"]) -> Report:
    results = list(rules.judge(package, promises))
    findings = [record(rule, f, waivers) for rule, f in results if isinstance(f, Finding)]
    left = [result.sentence for _, result in results if isinstance(result, Unchecked)]
    if package.is_for_windows:
        left = [sentence.removesuffix(" Pass --prefix.") for sentence in left]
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
        "package": hide_credentials(package.title),
        "ok": is_ok(findings),
        "examined": _examined(package),
        "promised_targets": promises.targets,
        "modules": [
            _module(binary, gpus, dispatched(promises.modules.matching(binary, package)))
            for binary in package.binaries
        ],
        "loose_files": [_module(loose, gpus, []) for loose in package.loose],
        "findings": findings,
        "not_checked": [what for what, holds in unchecked.items() if holds]
        + _without_credentials(left),
    }


def combine(title: str, reports: Mapping[str, Report]) -> Report:
    """The report of a folder, from those of the packages in it, by their paths there."""

    def gathered(key: str) -> list[dict[str, Any]]:
        return [
            entry | {"file": posixpath.normpath(f"{path}/{entry['file']}")}
            for path, report in reports.items()
            for entry in report[key]
        ]

    examined: collections.Counter[str] = collections.Counter()
    for report in reports.values():
        examined.update(report["examined"])
    targets = (target for report in reports.values() for target in report["promised_targets"])
    return {
        "audit_version": VERSION,
        "package": title,
        "ok": all(report["ok"] for report in reports.values()),
        "examined": dict(examined),
        "promised_targets": list(dict.fromkeys(targets)),
        "modules": gathered("modules"),
        "loose_files": gathered("loose_files"),
        "findings": gathered("findings"),
        "not_checked": [
            f"{path}: {sentence}"
            for path, report in reports.items()
            for sentence in report["not_checked"]
        ],
        "packages": [{"path": path, **report} for path, report in reports.items()],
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


def _scope(report: Report) -> str:
    examined = report["examined"]
    files = f"{counted(examined['files'], 'file')}, {examined['native_files']} of them native"
    if examined["packages"]:
        files = f"{counted(examined['packages'], 'package')} with {files}"
    if examined["listed_files"]:
        return f"Examined {files}, against a list of {examined['listed_files']}."
    return f"Examined {files}."


def _heading(report: Report) -> str:
    return f"{report['path']}: {report['package']}" if "path" in report else report["package"]


def _summary(report: Report) -> str:
    kinds = ["waived" if f["waived"] else f["severity"] for f in report["findings"]]
    counts = {kind: kinds.count(kind) for kind in ("error", "warning", "waived")}
    parts = [counted(counts[kind], kind) for kind in ("error", "warning") if counts[kind]]
    if counts["waived"]:
        parts.append(f"{counts['waived']} waived")
    with_code = sum(bool(module["fatbins"]) for module in report["modules"])
    loose = ", and in loose files" if report["loose_files"] else ""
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
    yield _heading(report)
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
    yield _scope(report)
    yield _summary(report)


def _folder_lines(report: Report) -> Iterator[str]:
    for package in report["packages"]:
        yield from _lines(package)
        yield ""
    yield f"All of {report['package']}:"
    for package in report["packages"]:
        yield f"  {'ok' if package['ok'] else 'FAILED':6} {package['path']}"
    yield _scope(report)
    yield _summary(report)


def printable(lines: Iterable[str]) -> str:
    """File names come from the package, so they may not steer the terminal."""
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def text(report: Report) -> str:
    return printable(_folder_lines(report) if "packages" in report else _lines(report))


def _page_fields(report: Report) -> dict[str, Any]:
    gpus, rows = _grid(report)
    return report | {
        "heading": _heading(report),
        "summary": f"{_scope(report)} {_summary(report)}",
        "holdings": _holdings(report),
        "gpus": gpus,
        "rows": rows,
    }


def page(report: Report) -> str:
    import jinja2

    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    parts = [_page_fields(package) for package in report.get("packages", [report])]
    summary = f"{_scope(report)} {_summary(report)}"
    return str(template.render(report, parts=parts, summary=summary))
