"""Audits what a command wrote, for what the forced toolchain promises."""

import contextlib
import dataclasses
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from recipe_gen.binaries import facts
from recipe_gen.binaries.binary import Binary
from recipe_gen.binaries.facts import Package
from recipe_gen.carried.archs import Arch
from recipe_gen.carried.op_test import fatbin
from recipe_gen.commands.audit import calls, coverage, kernels, report
from recipe_gen.commands.audit.finding import Finding, some
from recipe_gen.commands.audit.promises import Promises, is_module
from recipe_gen.commands.exec.outputs import Written
from recipe_gen.model.manifest import Waiver

_OUR_FOLDER = re.compile(r"/recipe-gen-\d+/[\da-f]{16}\b")
_MAX_TEXT = 2**20  # bytes of a wheel's file that are searched for that
_BUNDLED = re.compile(r"[^/]+\.libs/")  # other people's libraries, which auditwheel has copied in


def _packages(written: Written) -> Iterator[tuple[Path, Package]]:
    """Not the wheels that pip has fetched because another needs them."""
    wheels = [path for path in written.new if path.suffix == ".whl"]
    needed = set()
    for wheel in wheels:
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(wheel) as archive:
            for name in (n for n in archive.namelist() if n.endswith(".dist-info/METADATA")):
                with archive.open(name) as file:
                    text = file.read(_MAX_TEXT).decode(errors="replace")
                needs = re.findall(r"(?m)^Requires-Dist: *([\w.-]+)", text)
                needed |= set(map(canonicalize_name, needs)) - {_name_of(wheel)}
    for path, readable in written.new.items():
        if _name_of(path) not in needed if path in wheels else _is_elf(readable):
            package = facts.read(readable)
            own = [binary for binary in package.binaries if not _BUNDLED.match(binary.name)]
            yield path, dataclasses.replace(package, binaries=own)


def _name_of(wheel: Path) -> str:
    return canonicalize_name(wheel.name.partition("-")[0])


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _leaks(path: Path, package: Package) -> Iterator[Finding]:
    cure = "Have the build resolve links in the toolkit's path, or name the real toolkit there."
    for binary in package.binaries:
        paths = binary.linking.rpath + binary.linking.runpath
        # A library in a build tree may have an RPATH that its installation will replace.
        if not package.is_library and (ours := list(filter(_OUR_FOLDER.search, paths))):
            affects = "Anyone who has such a folder: its libraries may load in place of others."
            yield Finding(binary.name, f"Its RPATH holds {ours[0]}.", affects, cure)
    if not package.is_library:
        with zipfile.ZipFile(path) as archive:
            small = (info for info in archive.infolist() if info.file_size <= _MAX_TEXT)
            texts = ((info.filename, archive.read(info).decode("latin-1")) for info in small)
            if names := [name for name, text in texts if _OUR_FOLDER.search(text)]:
                evidence = f"The forced toolchain's folder is named in {some(names)}."
                yield Finding(package.title, evidence, "Code that looks there.", cure, "warning")


def _serves_none(binaries: Sequence[Binary], promises: Promises) -> bool:
    """A floor explains a gap, but not a build for none of the asked GPUs."""
    units = [unit for binary in binaries for unit in binary.fatbins]
    is_plain = any(not Arch.named(t).suffix for b in binaries for own in b.own_archs for t in own)
    runs = (coverage.of_unit(unit, t)[0] for unit in units for t in promises.targets)
    return is_plain and bool(units) and all(how == coverage.NONE for how in runs)


def _is_cpu_build(written: Written, packages: dict[Path, Package], promises: Promises) -> bool:
    def has_code(path: Path) -> bool:
        with contextlib.suppress(ValueError, OSError):
            return bool(fatbin.fatbins(path))
        return False

    if any(holder.fatbins for p in packages.values() for holder in p.holders):
        return False
    is_extension = any(
        not package.is_library or (binary.is_python_module and path.is_relative_to(Path.cwd()))
        for path, package in packages.items()
        for binary in package.binaries
    )
    is_wanted = any(m.device_code for m in promises.modules) or written.has_cuda_sources
    return is_extension and is_wanted and not any(map(has_code, written.older))


def _findings(
    written: Written, packages: dict[Path, Package], promises: Promises
) -> Iterator[tuple[Path, str, Finding]]:
    for path, package in packages.items():
        yield from ((path, rule, found) for rule, found in kernels.findings(package, promises))
        yield from ((path, "no-device-link", f) for f in calls.no_device_link(package, promises))
        yield from ((path, "bad-rpath", found) for found in _leaks(path, package))
        declared = (
            m for m in promises.modules for b in package.binaries if is_module(b, m, package)
        )
        if any(module.device_code for module in declared):
            left = kernels.no_device_code(package, promises)
            yield from ((path, "no-device-code", f) for f in left if isinstance(f, Finding))
    here, binaries = Path.cwd(), [b for package in packages.values() for b in package.binaries]
    if _serves_none(binaries, promises):
        evidence = "The project's own flags start above every asked arch."
        found = Finding("", evidence, "Every asked GPU.", "Ask for that arch, or a newer one.")
        yield here, "missing-arch", found
    if _is_cpu_build(written, packages, promises):
        evidence = "It has CUDA sources, and the extension that was built holds no GPU code."
        yield here, "no-device-code", Finding("", evidence, kernels.CPU_BUILD, kernels.FORCE_CUDA)


def judge(written: Written, promises: Promises, waivers: Sequence[Waiver]) -> tuple[bool, str]:
    """Whether all is well, and what to say."""
    packages, records = dict(_packages(written)), []
    for path, rule, finding in _findings(written, packages, promises):
        record = report.record(rule, finding, waivers)
        within = finding.file if path in packages and not packages[path].is_library else ""
        records.append(record | {"file": f"{os.path.relpath(path)} {within}".strip()})
    is_ok = report.is_ok(records)
    with_code = sum(bool(binary.fatbins) for p in packages.values() for binary in p.binaries)
    lines = [line for record in records for line in report.paragraph(record)]
    if not written.is_complete:
        lines.append("Not checked: some of this folder, which has too many files.")
    if not packages:
        lines.append("Audit: the command wrote no library or wheel here.")
    elif is_ok:
        lines.append(f"Audit: GPU code in {with_code} native files, and no unexplained gap.")
    else:
        lines += [
            "",
            "Audit: the command succeeded, but its result is wrong. --no-audit skips this.",
        ]
    return is_ok, report.printable(lines)
