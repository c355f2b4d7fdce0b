"""Whether the loader finds every library and symbol, in the environment of --prefix."""

import dataclasses
import os
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.linking import Symbol
from recipe_gen.audit.environment import Environment
from recipe_gen.audit.finding import Finding, Unchecked, some
from recipe_gen.audit.loader import Loaded, Process, Way
from recipe_gen.audit.promises import Promises

_PYTHONS = re.compile(r"_?Py")
_WHEEL_LIBRARIES = ("torch/lib/*.so*", "nvidia/*/lib/*.so*", "cusparselt/lib/*.so*")
_FAILS = "Everyone with this environment: it does not load."


class Attempt(NamedTuple):
    """One file of the package being loaded, with all that it needs."""

    binary: Binary
    process: Process
    scope: list[Loaded]
    fresh: list[Loaded]  # those of `scope` that were not in memory before

    def about(self, loaded: Loaded) -> tuple[str, str]:
        """The package's file to report a fault of `loaded` under, and the sentence's subject."""
        if name := self.process.environment.names.get(loaded.real):
            return name, "It"
        return self.binary.name, f"It loads {loaded.real}, which"


def _spare(package: Package, environment: Environment) -> dict[str, list[str]]:
    names = libraries.file_names(package)
    own = [
        (name, environment.places[binary.name])
        for name, binary in libraries.bundled(package).items()
        if name in names or (package.loads_libraries and environment.is_real)
    ]
    wheels = [path for pattern in _WHEEL_LIBRARIES for path in environment.in_sites(pattern)]
    found: dict[str, list[str]] = {}
    for name, path in [*own, *((os.path.basename(path), path) for path in wheels)]:
        found.setdefault(name, []).append(path)
    return found


def _import_torch(process: Process) -> None:
    """Loads what `import torch` does. It finds NVIDIA's wheels by itself."""
    for path in process.environment.in_sites("torch/lib/libtorch_global_deps.so")[:1]:
        process.shared.extend(process.open(path))
    for path in process.environment.in_sites("torch/_C.*so")[:1]:
        process.open(path)


def _attempts(package: Package, promises: Promises) -> Iterator[Attempt]:
    """A library that another one needs is loaded through that one, unless Python imports it."""
    environment = Environment(package, promises.prefix)
    empty = Process(environment, _spare(package, environment))
    python = empty.fork()
    if environment.python:
        python.shared.extend(python.open(environment.python))
    needed = {name for binary in package.binaries for name in binary.needed}
    if libraries.needs_torch(package) or any(map(libraries.TORCH.match, needed)):
        _import_torch(python)
    own = libraries.bundled(package)
    linked = {own[name].name for name in needed if name in own}
    reached: set[str] = set()
    for binary in sorted(libraries.dynamic(package), key=lambda binary: binary.name in linked):
        place = environment.places[binary.name]
        if place in reached and not binary.is_python_module:
            continue
        process = (empty if binary.linking.is_program else python).fork()
        before = {loaded.real for loaded in process.known.values()} - environment.names.keys()
        scope = process.open(place)
        reached.update(loaded.real for loaded in scope)
        yield Attempt(binary, process, scope, [x for x in scope if x.real not in before])


def _is_foreign(attempt: Attempt) -> bool:
    """Whether this machine lacks the C library for the file's processor."""
    needs = (pair for loaded in attempt.scope for pair in loaded.needs.items())
    return any(libraries.GLIBC.match(name) and not found for name, found in needs)


def _is_excused(name: str, promises: Promises) -> bool:
    return libraries.is_the_drivers(name) or libraries.may_be_missing(name, promises)


def _missing(attempt: Attempt, promises: Promises) -> Iterator[Finding]:
    for loaded in attempt.fresh:
        absent = [n for n, found in loaded.needs.items() if not (found or _is_excused(n, promises))]
        if absent:
            file, subject = attempt.about(loaded)
            yield Finding(
                file,
                f"{subject} needs {some(absent)}, which the loader does not find.",
                _FAILS,
                "Depend on the package with that library, and reach it with an RPATH from $ORIGIN.",
            )


def _borrowed(attempt: Attempt) -> Iterator[Finding]:
    environment = attempt.process.environment
    inside = environment.root.rstrip("/") + "/"
    for loaded in (loaded for loaded in attempt.fresh if loaded.real in environment.names):
        paths = [
            found.path
            for name, found in loaded.needs.items()
            if found and found in attempt.fresh and not libraries.is_usual(name)
            if found.way is Way.SYSTEM and not found.path.startswith(inside)
        ]
        if paths:
            yield Finding(
                environment.names[loaded.real],
                f"It finds {some(paths)} on this machine, and not in the environment.",
                "Everyone with this environment on a machine without that: it does not load.",
                "Depend on the package with that library, or bundle it.",
                "warning",
            )


def _off_path(attempts: list[Attempt]) -> Iterator[tuple[str, Finding]]:
    """Each library that is installed and that no search finds, with the finding for that."""
    # Once another module has loaded a library, its name is enough.
    reachable = {x.real for each in attempts for x in each.scope[1:] if x.way is not Way.OFF_PATH}
    for attempt in attempts:
        environment = attempt.process.environment
        needs = ((loaded, *need) for loaded in attempt.fresh for need in loaded.needs.items())
        for loaded, name, found in needs:
            if not (found and found.way is Way.OFF_PATH and found in attempt.fresh):
                continue
            is_certain = found.real in environment.names.keys() - reachable and (
                environment.is_real or not libraries.is_known(name)
            )
            file, subject = attempt.about(loaded)
            finding = Finding(
                file,
                f"{subject} needs {name}, which is installed where no RPATH leads.",
                "Everyone who has not loaded that library first: it does not load.",
                "Add that library's folder to the RPATH, relative to $ORIGIN.",
                "error" if is_certain else "warning",
            )
            yield name, finding


def _softened(package: Package, findings: list[Finding], broken: Set[str]) -> Iterator[Finding]:
    """Of several builds of one library, only one has to load."""
    failing = broken | {finding.file for finding in findings if finding.severity == "error"}
    by_name = {binary.name: binary for binary in package.binaries}
    for finding in dict.fromkeys(findings):
        others = libraries.alternatives(by_name[finding.file], package.binaries)
        if loading := [other.file_name for other in others if other.name not in failing]:
            affects = f"Users of this environment who need it in place of {some(loading)}."
            finding = dataclasses.replace(finding, affects=affects, severity="warning")
        yield finding


def missing_library(package: Package, promises: Promises) -> Iterator[Finding | Unchecked]:
    if not promises.prefix and libraries.dynamic(package):
        yield Unchecked("symbols and libraries from outside the package. Pass --prefix.")
    is_wheel = package.metadata and package.metadata.kind == "wheel"
    if not (promises.prefix or is_wheel):  # in other formats, the system's folders may hold it
        return
    attempts = list(_attempts(package, promises))
    findings: list[Finding] = []
    if promises.prefix:
        if foreign := [attempt.binary.name for attempt in attempts if _is_foreign(attempt)]:
            yield Unchecked(f"{some(foreign)}: this machine has no C library for that processor.")
        for attempt in (attempt for attempt in attempts if not _is_foreign(attempt)):
            findings += [*_missing(attempt, promises), *_borrowed(attempt)]
    off_path = list(_off_path(attempts))
    if not package.loads_libraries:
        findings += [finding for _, finding in off_path]
    elif names := sorted({name for name, _ in off_path}):
        yield Unchecked(f"{some(names)}: no RPATH leads there, so the package's code must load it.")
    yield from _softened(package, findings, set())


def _late_versions(attempt: Attempt, loaded: Loaded) -> Iterator[Finding]:
    file, subject = attempt.about(loaded)
    for name, versions in loaded.linking.needed_versions.items():
        found = loaded.needs.get(name)
        defined = found.linking.defined_versions if found else None
        if found and defined and (late := [v for v in versions if v not in defined]):
            yield Finding(
                file,
                f"{subject} needs version {some(late)} of {name}, which {found.real} lacks.",
                _FAILS,
                "Require a later release of that library, or build against this one.",
            )


def _undefined(attempt: Attempt, loaded: Loaded, absent: set[str]) -> list[Symbol]:
    left = loaded.linking.imports
    for other in (*attempt.process.shared, *attempt.scope):
        left = [symbol for symbol in left if not other.linking.defines(symbol)]
    drivers = {row.link for name in absent if (row := libraries.cuda_file(name))}
    return [s for s in left if not ((row := libraries.cuda_owner(s.name)) and row.link in drivers)]


def _doubt(package: Package, attempt: Attempt, symbol: Symbol, absent: set[str]) -> str | None:
    """Why a symbol that nothing defines may be there all the same."""
    environment = attempt.process.environment
    if _PYTHONS.match(symbol.name) and not environment.read(environment.python or ""):
        return "the environment has no Python to define that"
    if allowed := sorted(name for name in absent if not libraries.is_the_drivers(name)):
        return f"that may be in {some(allowed)}, which is allowed to be missing"
    for other in package.binaries:
        if (package.loads_libraries or other.linking.is_program) and other.linking.defines(symbol):
            return f"{other.file_name} defines that and is not linked, so it must be loaded first"
    return None


def undefined_symbol(package: Package, promises: Promises) -> Iterator[Finding | Unchecked]:
    if not promises.prefix:
        return
    findings: list[Finding] = []
    doubts: dict[str, set[str]] = {}
    broken = set()
    for attempt in _attempts(package, promises):
        absent = {name for x in attempt.scope for name, found in x.needs.items() if not found}
        if not all(_is_excused(name, promises) for name in absent):
            broken.add(attempt.binary.name)  # missing-library reports it
            continue
        for loaded in attempt.fresh:
            if late := list(_late_versions(attempt, loaded)):
                findings += late
                continue
            certain = []
            for symbol in _undefined(attempt, loaded, absent):
                if doubt := _doubt(package, attempt, symbol, absent):
                    doubts.setdefault(doubt, set()).add(symbol.name)
                else:
                    certain.append(str(symbol))
            if certain:
                file, subject = attempt.about(loaded)
                evidence = f"{subject} imports {some(certain)}, which nothing loaded defines."
                cure = "Link the library that defines it, or build against the releases in there."
                findings.append(Finding(file, evidence, _FAILS, cure))
    yield from _softened(package, findings, broken)
    for doubt, names in doubts.items():
        yield Unchecked(f"{some(sorted(names))}: {doubt}.")
