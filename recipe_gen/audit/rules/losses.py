"""The rules of --against: what a package could do, and its new build cannot."""

import collections
import re
from collections.abc import Iterator

from recipe_gen.audit import coverage
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.finding import Finding, some
from recipe_gen.audit.promises import Promises
from recipe_gen.model import toolkits
from recipe_gen.runtime.gpucode import names
from recipe_gen.runtime.gpucode.units import Unit

_CURE = "Compare the two builds' arch lists and switches. If it is meant, waive it."
_NATIVE_TYPES = {"f": "fp32", "d": "fp64", "a": "int8"}  # as they are mangled
_TOKEN = re.compile(r"(?P<length>\d+)|L[a-z]n?\d+E|[ST][\dA-Z]*_|[SD][a-z]|PK?[fda]|.")
_NAMED_BY_TYPE = re.compile(r"(?m)^[a-z]\w*_(fp16|f16|float16|bf16|bfloat16|fp32|fp8|int8|int4)$")


def _types(kernel: str) -> set[str]:
    """Those that it is instantiated for or points to. A scalar parameter says nothing."""
    found, at, in_template = set(names.dtypes(kernel)), 0, False
    while kernel.startswith("_") and (token := _TOKEN.match(kernel, at)):
        at = token.end() + int(token["length"] or 0)
        in_template = token[0] == "I" or (in_template and token[0] != "v")
        if token[0][0] == "P" or (in_template and len(token[0]) == 1):
            found.add(_NATIVE_TYPES.get(token[0][-1], ""))
    return found - {""}


def _units(package: Package) -> list[Unit]:
    return [unit for holder in package.holders for unit in holder.fatbins]


def _on(package: Package, gpu: str) -> tuple[str, set[str]]:
    """The best that any of it offers, and the kernels that work."""
    each = [coverage.of_unit(unit, gpu) for unit in coverage.for_vendor(_units(package), gpu)]
    best = max((runs for runs, _ in each), key=coverage.WORST_FIRST.index, default=coverage.NONE)
    return best, set().union(*(kernels for _, kernels in each))


def _gpus(old: Package) -> list[str]:
    held = {target for unit in _units(old) for target in unit.images if coverage.is_amd(target)}
    amd = coverage.ordered({*toolkits.amd_gpus(), *(t for t in held if "generic" not in t)})
    # Of the Jetsons, only those that it had code for: any PTX would count for them all.
    own = {target.rstrip("af") for unit in _units(old) for target in unit.images}
    nvidia = {f"sm_{gpu.arch.code}" for gpu in toolkits.gpus() if not gpu.arch.is_embedded}
    return [*coverage.ordered(nvidia | {t for t in own if t.startswith("sm_")}), *amd]


def lost_gpu(package: Package, promises: Promises) -> Iterator[Finding]:
    if not (old := promises.old):
        return
    falls = collections.defaultdict(list)
    for gpu in _gpus(old):
        before, now = _on(old, gpu)[0], _on(package, gpu)[0]
        if coverage.WORST_FIRST.index(now) < coverage.WORST_FIRST.index(before):
            falls[now].append(f"{coverage.name_of(gpu)} ({gpu})")
    if gpus := falls[coverage.NONE]:
        evidence = f"{old.title} ran on {', '.join(gpus)}, and this has no code for them."
        yield Finding(package.title, evidence, "Their users, who upgrade.", _CURE, "error", gpus)
    if gpus := falls[coverage.PTX]:
        evidence = f"{old.title} had machine code for {', '.join(gpus)}, and this has only PTX."
        affects = "Their users: a slow first call, or none with an older driver."
        yield Finding(package.title, evidence, affects, _CURE, "warning", gpus)


def _by_family(kernels: set[str]) -> dict[str, set[str]]:
    found = collections.defaultdict(set)
    for kernel in kernels:
        found[names.family(kernel)].add(kernel)
    return found


def _lost(before: set[str], now: set[str]) -> Iterator[tuple[str, str]]:
    """Each loss as its kind and its name. A changed signature is none."""
    families = _by_family(now)
    for family, kernels in sorted(_by_family(before).items()):
        if family not in families:
            yield "kernel", family
        elif kernels != families[family]:
            had, has = (set().union(*map(_types, own)) for own in (kernels, families[family]))
            yield from (("dtype", f"{dtype} in {family}") for dtype in sorted(had - has))
            if had <= has and kernels > families[family]:
                yield "variant", f"{len(kernels - families[family])} of {family}"


def _losses(package: Package, old: Package, kind: str) -> Iterator[tuple[str, list[str]]]:
    """Where something of a kind is lost, and what. A lost GPU is told apart."""
    served = {gpu: (_on(old, gpu), _on(package, gpu)) for gpu in _gpus(old)}
    before, now = (set().union(*(pair[side][1] for pair in served.values())) for side in (0, 1))
    everywhere = set(_lost(before, now))
    if gone := sorted(name for own, name in everywhere if own == kind):
        yield "every GPU", gone
    places = collections.defaultdict(list)
    for gpu, ((_, before), (runs, now)) in served.items():
        here = tuple(
            loss[1] for loss in _lost(before, now) if loss[0] == kind and loss not in everywhere
        )
        if here and runs != coverage.NONE:
            places[here].append(coverage.name_of(gpu))
    yield from ((", ".join(gpus), list(gone)) for gone, gpus in places.items())


def _findings(package: Package, old: Package, kind: str, severity: str) -> Iterator[Finding]:
    for where, gone in _losses(package, old, kind):
        evidence = f"These {kind}s of {old.title} are gone or empty on {where}: {some(gone)}."
        affects = "Everyone who used them, unless they were only renamed."
        yield Finding(package.title, evidence, affects, _CURE, severity, gone)


def lost_kernel(package: Package, promises: Promises) -> Iterator[Finding]:
    if promises.old:
        yield from _findings(package, promises.old, "kernel", "error")
        yield from _findings(package, promises.old, "variant", "warning")


def lost_dtype(package: Package, promises: Promises) -> Iterator[Finding]:
    if not (old := promises.old):
        return
    yield from _findings(package, old, "dtype", "error")
    before, now = (
        {match[0] for binary in own.binaries for match in _NAMED_BY_TYPE.finditer(binary.strings)}
        for own in (old, package)
    )
    stems = {name.rpartition("_")[0] for name in now}
    gone = sorted(name for name in before - now if name.rpartition("_")[0] in stems)
    # The linker may store a name as the end of a longer one.
    if gone := [n for n in gone if not any(f"{n}\n" in b.strings for b in package.binaries)]:
        evidence = (
            f"These functions of {old.title} are gone, and their twins are not: {some(gone)}."
        )
        yield Finding(package.title, evidence, "Everyone who used them.", _CURE, "error", gone)
