"""The report: one versioned record, whose fields are the keys of the audit's JSON."""

from __future__ import annotations

import dataclasses
import fnmatch
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from recipe_gen.audit import gpus, rules
from recipe_gen.audit.binaries.elf import CAN_READ_AVX
from recipe_gen.audit.binaries.facts import CodeFile, Package
from recipe_gen.audit.declared import dispatched_kernels
from recipe_gen.audit.expectations import Expectations
from recipe_gen.audit.finding import Finding, Severity
from recipe_gen.urls import hide_credentials

if TYPE_CHECKING:
    from recipe_gen.model.manifest import Waiver

VERSION = 1


@dataclass(frozen=True)
class Examined:
    packages: int
    files: int
    native_files: int
    listed_files: int


@dataclass(frozen=True)
class GpuCell:
    runs: str  # the label of the worst support in any fatbin
    fatbins: int  # how many have only that


@dataclass(frozen=True)
class FileSummary:
    file: str
    fatbins: int
    kernels: int
    targets: list[str]
    gpus: dict[str, GpuCell]  # by product name


@dataclass(frozen=True)
class ReportedFinding:
    rule: str
    file: str
    evidence: str
    affects: str
    cure: str
    severity: Severity
    names: list[str]
    waived: str | None  # the waiver's reason

    @property
    def status(self) -> str:
        """error, warning or waived."""
        return "waived" if self.waived else self.severity


@dataclass(frozen=True)
class Report:
    package: str
    ok: bool
    examined: Examined
    promised_targets: list[str]
    modules: list[FileSummary]
    loose_files: list[FileSummary]
    findings: list[ReportedFinding]
    not_checked: list[str]
    packages: Mapping[str, Report] = field(default_factory=dict)  # for a folder: those in it

    def as_json(self) -> dict[str, Any]:
        record = dataclasses.asdict(dataclasses.replace(self, packages={}))
        del record["packages"]
        if self.packages:
            parts = self.packages.items()
            record["packages"] = [{"path": path, **part.as_json()} for path, part in parts]
        return {"audit_version": VERSION, **record}


def _waiver_reason(rule: str, file: str, waivers: Sequence[Waiver]) -> str | None:
    for waiver in waivers:
        if waiver.rule == rule and fnmatch.fnmatch(file, waiver.file):
            return waiver.reason
    return None


def reported(rule: str, finding: Finding, waivers: Sequence[Waiver]) -> ReportedFinding:
    """Any text from a package may hold a URL: a search path, a requirement, a listed file."""
    return ReportedFinding(
        rule=rule,
        file=hide_credentials(finding.file),
        evidence=hide_credentials(finding.evidence),
        affects=hide_credentials(finding.affects),
        cure=hide_credentials(finding.cure),
        severity=finding.severity,
        names=[hide_credentials(name) for name in finding.names],
        waived=_waiver_reason(rule, finding.file, waivers),
    )


def is_ok(findings: Iterable[ReportedFinding]) -> bool:
    return not any(finding.status == "error" for finding in findings)


def _summarize(file: CodeFile, columns: list[str], dispatched: list[str]) -> FileSummary:
    supports = gpus.worst_support(file.fatbins, columns, dispatched)
    cells = {
        gpus.product_name(gpu): GpuCell(support.label, count)
        for gpu, (support, count) in zip(columns, supports, strict=True)
    }
    return FileSummary(
        file=file.name,
        fatbins=len(file.fatbins),
        kernels=len({kernel for fatbin in file.fatbins for kernel in fatbin.kernels}),
        targets=gpus.sort_targets({target for fatbin in file.fatbins for target in fatbin.targets}),
        gpus=cells,
    )


def _examined(package: Package) -> Examined:
    return Examined(
        packages=1 if package.metadata else 0,
        files=sum(not name.endswith("/") for name in package.files),
        native_files=len(package.binaries),
        listed_files=len({path for file_list in package.file_lists for path in file_list.paths}),
    )


def _not_checked(package: Package, expected: Expectations, from_rules: list[str]) -> list[str]:
    sentences = []
    if package.fatbins and not expected.targets:
        sentences.append("archs: none were promised. Pass --arch or --manifest.")
    if not expected.modules:
        sentences.append("modules and functions: none were declared. Pass --manifest.")
    if not package.metadata:
        sentences.append("pins: there is no package metadata.")
    if not CAN_READ_AVX:
        sentences.append("AVX: iced-x86 is not installed. Run `pip install iced-x86`.")
    if package.is_for_windows:  # for which --prefix does not work
        from_rules = [sentence.removesuffix(" Pass --prefix.") for sentence in from_rules]
    return sentences + [hide_credentials(sentence) for sentence in from_rules]


def build(package: Package, expected: Expectations, waivers: Sequence[Waiver]) -> Report:
    findings = []
    unchecked = []
    for rule, result in rules.apply_all(package, expected):
        if isinstance(result, Finding):
            findings.append(reported(rule, result, waivers))
        else:
            unchecked.append(result.sentence)
    findings.sort(key=lambda finding: (bool(finding.waived), finding.severity))

    columns = gpus.grid_columns({target for fatbin in package.fatbins for target in fatbin.images})
    modules = []
    for binary in package.binaries:
        dispatched = dispatched_kernels(expected.modules.matching(binary, package))
        modules.append(_summarize(binary, columns, dispatched))
    return Report(
        package=hide_credentials(package.title),
        ok=is_ok(findings),
        examined=_examined(package),
        promised_targets=list(expected.targets),
        modules=modules,
        loose_files=[_summarize(code, columns, []) for code in package.loose_code],
        findings=findings,
        not_checked=_not_checked(package, expected, unchecked),
    )


def _under(folder: str, file: str) -> str:
    return posixpath.normpath(f"{folder}/{file}")


def combine(title: str, reports: Mapping[str, Report]) -> Report:
    """The report of a folder, from those of the packages in it, by their paths there."""
    targets: list[str] = []
    modules: list[FileSummary] = []
    loose_files: list[FileSummary] = []
    findings: list[ReportedFinding] = []
    not_checked: list[str] = []
    for path, part in reports.items():
        targets += part.promised_targets
        modules += [dataclasses.replace(m, file=_under(path, m.file)) for m in part.modules]
        loose_files += [dataclasses.replace(m, file=_under(path, m.file)) for m in part.loose_files]
        findings += [dataclasses.replace(f, file=_under(path, f.file)) for f in part.findings]
        not_checked += [f"{path}: {sentence}" for sentence in part.not_checked]
    counts = [part.examined for part in reports.values()]
    return Report(
        package=title,
        ok=is_ok(findings),
        examined=Examined(
            packages=sum(count.packages for count in counts),
            files=sum(count.files for count in counts),
            native_files=sum(count.native_files for count in counts),
            listed_files=sum(count.listed_files for count in counts),
        ),
        promised_targets=list(dict.fromkeys(targets)),
        modules=modules,
        loose_files=loose_files,
        findings=findings,
        not_checked=not_checked,
        packages=reports,
    )
