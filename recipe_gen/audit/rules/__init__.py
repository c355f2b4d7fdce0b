"""Judges the facts. A rule is a function from a package and its promises to findings."""

import re
from collections.abc import Callable, Iterator

from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.finding import Finding, Unchecked, some
from recipe_gen.audit.promises import Promises
from recipe_gen.audit.rules import contents, host, kernels, losses


def missing_module(package: Package, promises: Promises) -> Iterator[Finding]:
    ending = ".pyd" if package.is_for_windows else ".so"
    present = {id(module) for _, module in promises.modules.pairs(package)}
    for module in promises.modules:
        if id(module) not in present:
            yield Finding(
                module.name.replace(".", "/") + ending,
                f"{module.name} is declared, and no native library has that path.",
                "Everyone who uses it: an ImportError, or a silent fallback.",
                "Turn on the switch that builds it, and look for a swallowed error in the log.",
            )


def missing_function(package: Package, promises: Promises) -> Iterator[Finding]:
    def holds(binary: Binary, function: str) -> bool:
        # The linker may store a name as the end of a longer one. One that the compiler has folded
        # into instructions is still in the symbol of the C++ function behind it.
        name = function.rpartition("::")[2]
        in_symbols = f"{name}\n" in binary.symbols or f"{len(name)}{name}" in binary.symbols
        return in_symbols or f"{name}\n" in binary.strings

    for binary, module in promises.modules.pairs(package):
        if missing := [name for name in module.function_names() if not holds(binary, name)]:
            yield Finding(
                binary.name,
                f"These names are nowhere in it: {some(missing)}.",
                "Everyone who calls them: an AttributeError.",
                "Force the define that guards them, in `switches.nvcc-flags` and `cxx-flags`.",
            )


def missing_bf16(package: Package, promises: Promises) -> Iterator[Finding]:
    spelling = re.compile(r"^([a-z]\w*_)(fp16|f16|float16)$", re.MULTILINE)
    for binary in package.binaries:
        if not (
            binary.fatbins
            and (binary.is_python_module or {"libc10.so", "c10.dll"} & {*binary.needed})
        ):
            continue
        missing = [
            stem + dtype
            for stem, dtype in sorted(spelling.findall(binary.strings))
            if not re.search(rf"{stem}(bf16|bfloat16)\n", binary.strings)
        ]
        if missing:
            yield Finding(
                binary.name,
                f"These have no bf16 twin: {some(missing)}.",
                "Users of bf16 models, even on GPUs that have bf16.",
                "If an old arch in the list turned bf16 off, force its define in `switches`.",
                "warning",
            )


_JUDGES: dict[str, Callable[[Package, Promises], Iterator[Finding | Unchecked]]] = {
    rule.__name__.replace("_", "-"): rule
    for rule in (
        *contents.RULES,
        kernels.no_device_code,
        kernels.unreadable_code,
        missing_module,
        missing_function,
        missing_bf16,
        *host.RULES,
        losses.lost_gpu,
        losses.lost_kernel,
        losses.lost_dtype,
    )
}
RULES = (*kernels.RULE_NAMES, *_JUDGES)


def judge(package: Package, promises: Promises) -> Iterator[tuple[str, Finding | Unchecked]]:
    yield from kernels.findings(package, promises)
    for rule, function in _JUDGES.items():
        yield from ((rule, finding) for finding in function(package, promises))
