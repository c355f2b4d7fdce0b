"""python -m benchmarks.builds FOLDER [--only PROJECT...] [--runs RUN...] [--other-python PATH]

It keeps each result in FOLDER, and goes on from there. docs/reference/fast.md explains the runs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from typing import Any

from benchmarks.builds import same

ROOT = Path(__file__).resolve().parents[2]
PROJECTS = {
    "torchsort": "0.1.10",
    "torch_spline_conv": "1.2.2",
    "torch_scatter": "2.1.2",
    "causal_conv1d": "1.7.0",
    "deepspeed": "0.20.3",
}
SWITCHES = {f"DS_BUILD_{op}": "1" for op in ("QUANTIZER", "TRANSFORMER_INFERENCE", "FUSED_ADAM")}
RUNS = ("plain", "cold", "warm", "other-python", "compare", "check")
COLUMNS = (
    *("Project", "CPU", "Wall", "Peak", "CPU, warm", "Next Python; five (extrapolated)"),
    *("Kernels that differ", "Symbols", "Weak symbols", "Ops"),
)
COMPARED = ("kernels", "symbols", "weak")
Result = dict[str, float]  # of one run, as it is stored in FOLDER/PROJECT/RUN.json


def _unpack(name: str, folder: Path, work: Path) -> Path:
    """Unpacks a project's sdist afresh into `work`, and returns its top folder."""
    if not any(folder.glob("*.tar.gz")):
        requirement = f"{name}=={PROJECTS[name]}" if name in PROJECTS else name
        subprocess.run(["unearth", "--no-binary", "-d", folder, requirement], check=True)
    (sdist,) = folder.glob("*.tar.gz")
    shutil.rmtree(work, ignore_errors=True)
    with tarfile.open(sdist) as archive:
        archive.extractall(work, filter="data")
    return next(work.iterdir())


def _build_command(run: str, args: argparse.Namespace) -> list[str]:
    python = args.other_python if run == "other-python" else sys.executable
    command = [python, "-m", "recipe_gen", "exec"]
    if run != "plain":
        command.append("--fast")
    if args.arch:
        command += ["--arch", args.arch]
    return [*command, "--", python, "setup.py", "build", "--build-lib", "../lib"]


def build(name: str, run: str, args: argparse.Namespace) -> Result:
    folder = args.folder / name
    caches = folder / ("tmp" if run == "plain" else "kept")  # the fast runs share theirs
    if run == "cold":
        shutil.rmtree(caches, ignore_errors=True)
    caches.mkdir(parents=True, exist_ok=True)
    cores = len(os.sched_getaffinity(0))
    env = {**os.environ, **SWITCHES, "PYTHONPATH": str(ROOT), "MAX_JOBS": str(cores)}
    env |= {"TMPDIR": str(caches), "SCCACHE_DIR": str(caches / "sccache")}
    source = _unpack(name, folder, folder / run)

    start = time.monotonic()
    with (folder / f"{run}.log").open("w") as log:
        command = _build_command(run, args)
        process = subprocess.Popen(command, cwd=source, env=env, stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} did not build. See {log.name}.")
    return {
        "cpu": usage.ru_utime + usage.ru_stime,
        "wall": time.monotonic() - start,
        "peak": usage.ru_maxrss / 2**20,
        "cores": cores,
    }


def _contents(library: Path) -> dict[str, set[Any]]:
    """By the names in COMPARED."""
    strong, weak = same.symbols(library)
    return {"kernels": set(same.kernels(library).items()), "symbols": strong, "weak": weak}


def compare(folder: Path) -> Result:
    """Counts what the plain build's libraries have, and how much differs in the cold build's."""
    totals: Result = {}
    for key in COMPARED:
        totals[key] = totals[f"{key} differ"] = 0
    for library in (folder / "plain/lib").rglob("*.so"):
        plain = _contents(library)
        fast = _contents(folder / "cold" / library.relative_to(folder / "plain"))
        for key in COMPARED:
            totals[key] += len(plain[key])
            totals[f"{key} differ"] += len(plain[key] ^ fast[key])
    return totals


def check(name: str, folder: Path) -> Result:
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder / "cold/lib"), str(ROOT)])}
    subprocess.run([sys.executable, "-m", "benchmarks.builds.checks", name], env=env, check=True)
    return {"passed": True}


def _measure(name: str, run: str, args: argparse.Namespace) -> Result:
    if run == "compare":
        return compare(args.folder / name)
    if run == "check":
        return check(name, args.folder / name)
    return build(name, run, args)


def _gain(results: dict[str, Result], run: str, key: str) -> str:
    if "plain" not in results or run not in results:
        return ""
    before, after = results["plain"][key], results[run][key]
    if key == "peak":
        return f"{before:.1f} / {after:.1f} GB = {before / after:.1f}"
    return f"{before:.0f} / {after:.0f} s = {before / after:.1f}"


def _five_pythons(results: dict[str, Result]) -> str:
    if not {"plain", "cold", "other-python"} <= results.keys():
        return ""
    plain, cold, other = (results[run]["cpu"] for run in ("plain", "cold", "other-python"))
    return f"{other:.0f} s; {5 * plain / (cold + 4 * other):.1f}"


def _differences(results: dict[str, Result], key: str) -> str:
    totals = results.get("compare")
    return f"{totals[f'{key} differ']} of {totals[key]}" if totals else ""


def row(name: str, results: dict[str, Result]) -> list[str]:
    """A cell for each of COLUMNS. It is empty if a run that it needs is missing."""
    return [
        name,
        *(_gain(results, "cold", key) for key in ("cpu", "wall", "peak")),
        _gain(results, "warm", "cpu"),
        _five_pythons(results),
        *(_differences(results, key) for key in COMPARED),
        "passed" if "check" in results else "",
    ]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", default=list(PROJECTS), help="any on the index")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=RUNS[:-1])
    parser.add_argument("--arch", help="default: that of `exec`")
    parser.add_argument("--other-python", help="another minor release, with the same torch")
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    args.folder.mkdir(parents=True, exist_ok=True)
    runs = [run for run in args.runs if run != "other-python" or args.other_python]
    rows = [list(COLUMNS), ["---" for _ in COLUMNS]]
    for name in args.only:
        folder = args.folder / name
        for run in runs:
            path = folder / f"{run}.json"
            if not path.exists():
                path.write_text(json.dumps(_measure(name, run, args)))
        results = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
        rows.append(row(name, results))
    for cells in rows:
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
