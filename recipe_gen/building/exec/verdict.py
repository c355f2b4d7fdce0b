"""Audits what a command left behind, for what the forced toolchain promises."""

import dataclasses
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from recipe_gen.audit import coverage, report
from recipe_gen.audit.binaries import facts, gpu
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.finding import Finding, some
from recipe_gen.audit.promises import Promises
from recipe_gen.audit.rules import calls, kernels
from recipe_gen.building.exec.command_line import CommandLine
from recipe_gen.building.exec.installs import Install
from recipe_gen.building.exec.results import Results, may_hold_gpu_code
from recipe_gen.model.manifest import Waiver
from recipe_gen.runtime.archs import Arch, is_ptx
from recipe_gen.runtime.gpucode.units import Unit

_OUR_FOLDER = re.compile(r"/recipe-gen-\d+/[\da-f]{16}\b")
_MAX_TEXT = 2**20  # bytes of a wheel's file that are searched for that
_REBUILD = (
    "Delete it and the build folder, or pass pip --force-reinstall (uv --reinstall), so that it is "
    "compiled again."
)
_Located = tuple[Path, str, Finding]  # where, and by which rule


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


def _is_cpu_build(results: Results, promises: Promises) -> bool:
    if results.has_gpu_code:
        return False
    installed = {path for install in results.installs for path in install.libraries}
    is_extension = any(
        not package.is_library
        or (binary.is_python_module and (path.is_relative_to(Path.cwd()) or path in installed))
        for path, package in results.packages.items()
        for binary in package.binaries
    )
    is_wanted = any(module.device_code for module in promises.modules) or results.has_cuda_sources
    # A project may build one extension at a time, but a wheel has to be whole.
    is_in_parts = all(package.is_library for package in results.packages.values()) and not installed
    has_gpu_part = is_in_parts and any(map(may_hold_gpu_code, results.older_libraries))
    return is_extension and is_wanted and not has_gpu_part


def _lacks_its_modules(results: Results, promises: Promises, project_name: str | None) -> bool:
    """Whether the manifest's own package was built, with none of the GPU code that it declares."""
    wheels = (package.metadata for package in results.packages.values())
    built = {about.name for about in wheels if about}
    built |= {install.name for install in results.installs if install.is_new}
    modules = (module for module in promises.modules if module.output in (None, project_name))
    is_built = project_name is not None and canonicalize_name(project_name) in built
    return is_built and not results.has_gpu_code and any(module.device_code for module in modules)


def _package_findings(path: Path, package: Package, promises: Promises) -> Iterator[_Located]:
    yield from ((path, rule, finding) for rule, finding in kernels.findings(package, promises))
    yield from ((path, "no-device-link", f) for f in calls.no_device_link(package, promises))
    yield from ((path, "bad-rpath", finding) for finding in _leaks(path, package))
    for finding in kernels.unreadable_code(package, promises):
        if isinstance(finding, Finding):
            yield path, "unreadable-code", finding
    if any(module.device_code for _, module in promises.modules.pairs(package)):
        yield from ((path, "no-device-code", f) for f in kernels.no_device_code(package, promises))


def _asked_gpus(promises: Promises) -> list[str]:
    return [target for target in promises.targets if not is_ptx(target)]


def _runs_on(unit: Unit, target: str) -> bool:
    code = coverage.for_vendor([unit], target)
    return any(coverage.of_unit(each, target)[0] != coverage.NONE for each in code)


def _no_code_for(name: str, targets: Sequence[str], cure: str) -> Finding:
    users = ", ".join(map(coverage.name_of, targets))
    return Finding(
        name,
        f"It has GPU code that cannot run on {' '.join(targets)}.",
        f'Users of {users}: "no kernel image is available".',
        cure,
    )


def _binary_findings(path: Path, units: list[Unit], promises: Promises) -> Iterator[_Located]:
    """For a program, an object file or a static library, which no manifest describes."""
    lacking = [t for t in _asked_gpus(promises) if not all(_runs_on(unit, t) for unit in units)]
    if lacking and not gpu.has_own_archs(path):
        cure = "Have the build call nvcc from PATH or CUDA_HOME, and compile every file again."
        yield path, "missing-arch", _no_code_for(path.name, lacking, cure)


def _prebuilt_findings(install: Install, promises: Promises) -> Iterator[_Located]:
    """Its makers chose its archs. It only has to hold some code for each asked GPU."""
    lacking, with_code = _asked_gpus(promises), None
    paths = sorted(filter(may_hold_gpu_code, install.libraries), key=os.path.getsize)
    for path in paths:
        with facts.damage_in(path.name):
            units = gpu.in_library(path)
        with_code = path if units else with_code
        lacking = [t for t in lacking if not any(_runs_on(unit, t) for unit in units)]
        if not lacking:
            return
    if with_code:
        cure = (
            f"{install.title} came as a prebuilt wheel. Pass --no-binary with its name to build it."
        )
        yield with_code, "missing-arch", _no_code_for(with_code.name, lacking, cure)


def _nothing_built(command: CommandLine, results: Results) -> str | None:
    """The evidence, if pip or uv was asked for a package and none can be shown to be right."""
    if not command.builds_package or results.has_gpu_code:
        return None
    if (
        any(install.is_new for install in results.installs)
        or results.packages.keys() - results.reused
    ):
        return None
    installed = (path for install in results.installs for path in install.libraries)
    if any(map(may_hold_gpu_code, installed)):
        return None
    if results.installs:
        titles = some([install.title for install in results.installs])
        return f"Nothing was built, and what was installed before has no GPU code: {titles}."
    return "No wheel was written and no package was installed, as far as can be seen."


def _findings(
    command: CommandLine, results: Results, promises: Promises, project_name: str | None
) -> Iterator[_Located]:
    for path, package in results.packages.items():
        for _, rule, finding in _package_findings(path, package, promises):
            if path in results.reused:
                cure = f"The command left this file from an earlier build. {_REBUILD}"
                finding = dataclasses.replace(finding, cure=cure)
            yield path, rule, finding
    for path, units in results.other_binaries.items():
        yield from _binary_findings(path, units, promises)
    for install in results.installs:
        if install.is_prebuilt:
            yield from _prebuilt_findings(install, promises)
    here = Path.cwd()
    if _serves_none(
        [b for package in results.packages.values() for b in package.binaries], promises
    ):
        evidence = "The project's own flags start above every asked arch."
        finding = Finding("", evidence, "Every asked GPU.", "Ask for that arch, or a newer one.")
        yield here, "missing-arch", finding
    if _is_cpu_build(results, promises):
        evidence = "It has CUDA sources, and the extension that was built holds no GPU code."
        yield here, "no-device-code", Finding("", evidence, kernels.CPU_BUILD, kernels.FORCE_CUDA)
    elif _lacks_its_modules(results, promises, project_name):
        evidence = (
            f"The manifest declares GPU code, and the {project_name} that was built has none."
        )
        yield here, "no-device-code", Finding("", evidence, kernels.CPU_BUILD, kernels.FORCE_CUDA)
    if reason := _nothing_built(command, results):
        cure = (
            "Pass pip --force-reinstall (uv --reinstall), and name the environment or the output "
            "folder in the command."
        )
        yield here, "nothing-examined", Finding("", reason, "Perhaps every asked GPU.", cure)


def _shown(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _examined(results: Results) -> list[str]:
    installed = {path for install in results.installs for path in install.libraries}
    files = [path for path in (*results.packages, *results.other_binaries) if path not in installed]
    names = [f"the installed {install.title}" for install in results.installs]
    names += [f"the earlier {path.name}" if path in results.reused else path.name for path in files]
    return list(dict.fromkeys(names))


def _conclusion(results: Results, is_ok: bool) -> Iterator[str]:
    examined = _examined(results)
    if examined:
        yield f"Examined: {some(examined)}."
    with_code = sum(bool(h.fatbins) for p in results.packages.values() for h in p.holders)
    with_code += sum(map(bool, results.other_binaries.values()))
    prebuilt = (install for install in results.installs if install.is_prebuilt)
    with_code += sum(may_hold_gpu_code(path) for each in prebuilt for path in each.libraries)
    if not is_ok:
        yield "Audit: the command succeeded, but its result is wrong. --no-audit skips this."
    elif not examined:
        yield "Audit: nothing was examined, as the command left no native file or wheel here."
    elif not with_code:
        yield "Audit: none of that holds GPU code, so no arch was checked."
    else:
        yield f"Audit: GPU code in {with_code} native files, and no unexplained gap."


def judge(
    command: CommandLine,
    results: Results,
    promises: Promises,
    waivers: Sequence[Waiver],
    project_name: str | None,
) -> tuple[bool, str]:
    """Whether all is well, and what to say."""
    records = []
    for path, rule, finding in _findings(command, results, promises, project_name):
        is_in_a_wheel = path in results.packages and not results.packages[path].is_library
        place = f"{_shown(path)} {finding.file}" if is_in_a_wheel else _shown(path)
        records.append(report.record(rule, finding, waivers) | {"file": place})
    is_ok = report.is_ok(records)
    lines = [line for record in records for line in report.paragraph(record)]
    if lines:
        lines.append("")
    return is_ok, report.printable([*lines, *_conclusion(results, is_ok)])
