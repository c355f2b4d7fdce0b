"""`test RUNTIME_JSON VARIANT` checks the declared modules for a CUDA version, None or rocm."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from importlib.machinery import ExtensionFileLoader, PathFinder
from pathlib import Path
from typing import Any

from . import expectations
from .checks import USES_CUDA, missing_code, missing_functions


def locate(module: dict[str, Any]) -> list[Path]:
    """Finds a module without importing its package, which could hide a missing library."""
    if "file" in module:
        return sorted({path.resolve() for path in Path(sys.prefix).glob(module["file"])})
    *packages, _ = module["name"].split(".")
    spec = PathFinder.find_spec(module["name"], [str(Path(p, *packages)) for p in sys.path])
    is_native = spec and isinstance(spec.loader, ExtensionFileLoader)
    return [Path(spec.origin)] if spec and spec.origin and is_native else []


def check(module: dict[str, Any], targets: list[str], expected: dict[str, Any]) -> int:
    name, functions, paths = module["name"], module["functions"], locate(module)
    problems = [] if paths else ["is not installed as a native module"]
    earlier = (
        m for n in module.get("loads_after", ()) for m in expected["modules"] if m["name"] == n
    )
    first = [path for other in earlier for path in locate(other)]
    for path in paths:
        if targets and module.get("uses_cuda") and not USES_CUDA.search(path.read_bytes()):
            problems.append("names none of CUDA's libraries: it was built for the CPU only")
        if targets and module["device_code"]:
            problems += missing_code(
                path, targets, module["mixed_archs"], module.get("dispatched", ())
            )
        imported_as = name if module["load"] == "import" and "file" not in module else None
        excused = expected.get("missing_libraries", [])
        problems += missing_functions(
            path,
            imported_as,
            functions,
            module.get("links_torch", expected["links_torch"]),
            excused,
            first,
        )
    for problem in problems:
        print(f"FAILED {name} {problem}")
    if not problems:
        checked_targets = targets if module["device_code"] else []
        print(f"ok {name}: {len(functions)} functions", *checked_targets)
    return int(bool(problems))


def without_modules(expected: dict[str, Any], label: str) -> int:
    """The verdict for a package that has no module. A GPU variant must have one somewhere."""
    outputs = {module.get("output") for module in expected["modules"]}
    owners = sorted(name for name in outputs if name and expectations.modules(expected, label, name))
    if owners:
        print(f"Nothing was examined: the native modules are tested with {', '.join(owners)}.")
        return 0
    if not expected["targets"][label]:
        print("Nothing was examined: the CPU variant declares no native module.")
        return 0
    print(f"FAILED: no module is declared for the variant {label}, so nothing was examined.")
    return 1


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("runtime_json", type=Path)
    parser.add_argument("variant")
    parser.add_argument("--output", help="which of a recipe's packages is being tested")
    parser.add_argument("--record", help="the package whose build recorded the arch list")
    parser.add_argument("--only", type=int, help="check one module, in this process")
    args = parser.parse_args(arguments)
    expected = json.loads(args.runtime_json.read_bytes())["op_test"]
    if (label := expectations.serving(expected["targets"], args.variant)) is None:
        sys.exit(f"This recipe has no variant for CUDA {args.variant!r}.")
    modules, targets = expectations.modules(expected, label, args.output), expected["targets"][label]
    if targets == expectations.RECORDED:
        record = Path(sys.prefix, expectations.record_path(args.record))
        if not record.is_file():
            sys.exit(f"FAILED: {record}, the arch list that the build followed, is not installed.")
        targets = record.read_text(encoding="utf-8")

    if args.only is not None:
        module = modules[args.only]
        own = expectations.narrowed(targets.split(), module.get("archs"))
        return check(module, own, expected)

    for name, reason in expected.get("left_out", {}).get(label, {}).items():
        print(f"left out {name}: {reason}", flush=True)
    if not modules and args.output is None and any("output" in m for m in expected["modules"]):
        sys.exit("FAILED: nothing was examined. The recipe has several outputs: pass --output.")
    if not modules:
        return without_modules(expected, label)
    # One fresh process for each module, so that none can lean on what another has loaded.
    again = [sys.executable, "-B", *sys.argv, "--only"]
    failed = [m["name"] for index, m in enumerate(modules) if subprocess.call([*again, str(index)])]
    print(
        f"{len(modules) - len(failed)} of {len(modules)} modules are sound.",
        *(f"Not {name}." for name in failed),
    )
    return int(bool(failed))
