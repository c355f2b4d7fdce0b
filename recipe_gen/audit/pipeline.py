"""Runs an audit: reads the packages, gathers what is expected of each, and builds the report."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from recipe_gen.audit import expectations, inputs, printing, report
from recipe_gen.audit.binaries import facts
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.expectations import Expectations
from recipe_gen.audit.report import Report
from recipe_gen.audit.rules import RULE_NAMES
from recipe_gen.errors import InputError
from recipe_gen.files import output

if TYPE_CHECKING:  # the manifest's model takes as long to load as a package does to read
    from recipe_gen.model.manifest import Manifest, Waiver


@dataclass(frozen=True)
class Request:
    path: Path  # a package, a library or a folder
    archs: str | None = None
    cuda: str | None = None
    manifest: Path | None = None
    prefix: Path | None = None  # an environment that it must load in
    against: Path | None = None  # an earlier build
    html: Path | None = None  # where to write the report as a page


def _load_manifest(path: Path | None) -> tuple[Path | None, Manifest | None]:
    """The manifest's file, which `path` may only lead to, and its content."""
    if path is None:
        return None, None
    from recipe_gen.model import loading

    file = loading.locate(path)
    manifest = loading.load(file)
    for waiver in manifest.waivers:
        if waiver.rule not in RULE_NAMES:
            known = ", ".join(RULE_NAMES)
            raise InputError(f"a waiver names the rule {waiver.rule!r}. Known: {known}.")
    return file, manifest


def _check_paths(request: Request, manifest_file: Path | None) -> None:
    input_files = [
        path.resolve() for path in (request.path, request.against, manifest_file) if path
    ]
    if request.html and request.html.resolve() in input_files:
        raise InputError(f"--html would overwrite {request.html}, which is an input.")
    if request.prefix and not request.prefix.is_dir():
        raise InputError(f"--prefix {request.prefix} is not a folder. Name an environment's root.")


def _read_baseline(path: Path) -> Package:
    packages = list(inputs.read(path).values())
    if len(packages) > 1:
        raise InputError(f"--against {path} holds {len(packages)} packages. Name one of them.")
    if not packages[0].code_files:
        raise InputError(f"--against {path} has no native file to compare. Name an older build.")
    return packages[0]


def _expectations(
    package: Package, request: Request, manifest: Manifest | None, baseline: Package | None
) -> Expectations:
    if request.prefix and package.is_for_windows:
        raise InputError(f"--prefix follows Linux's loader, and {package.path} is for Windows.")
    expected = expectations.gather(
        package, arch=request.archs, cuda=request.cuda, manifest=manifest
    )
    return dataclasses.replace(
        expected, prefix=request.prefix, baseline=baseline, must_be_examined=True
    )


def _report(request: Request, manifest: Manifest | None) -> Report:
    packages = inputs.read(request.path)
    third_party = inputs.third_party_python(packages)
    baseline = _read_baseline(request.against) if request.against else None
    if baseline and len(packages) - len(third_party) > 1:
        raise InputError(
            f"--against compares one package, and {request.path} holds several. Name one."
        )
    waivers = manifest.waivers if manifest else []
    reports = {}
    for name, package in packages.items():
        if name in third_party:
            expected = Expectations()
        else:
            expected = _expectations(package, request, manifest, baseline)
        reports[name] = report.build(package, expected, waivers)
    if list(reports) == [inputs.ITSELF]:
        return reports[inputs.ITSELF]
    return report.combine(request.path.resolve().name, reports)


def run(request: Request) -> Report:
    manifest_file, manifest = _load_manifest(request.manifest)
    _check_paths(request, manifest_file)
    result = _report(request, manifest)
    if request.html:
        output.replace({request.html: printing.html(result).encode(errors="replace")})
    return result


def audit_built_package(path: Path, waivers: Sequence[Waiver]) -> Report:
    """Holds a conda package to what the recipe inside it expects."""
    package = facts.read(path)
    return report.build(package, expectations.gather(package), waivers)
