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
Result = dict[str, Any]


def _unpack(name: str, folder: Path, work: Path) -> Path:
    if not any(folder.glob("*.tar.gz")):
        wanted = f"{name}=={PROJECTS[name]}" if name in PROJECTS else name
        subprocess.run(["unearth", "--no-binary", "-d", folder, wanted], check=True)
    (sdist,) = folder.glob("*.tar.gz")
    shutil.rmtree(work, ignore_errors=True)
    with tarfile.open(sdist) as archive:
        archive.extractall(work, filter="data")
    return next(work.iterdir())


def build(name: str, run: str, args: argparse.Namespace) -> Result:
    own = args.folder / name
    if run == "cold":
        shutil.rmtree(own / "kept", ignore_errors=True)
    kept = own / ("kept" if run != "plain" else "tmp")
    kept.mkdir(parents=True, exist_ok=True)
    python, cores = (
        args.other_python if run == "other-python" else sys.executable,
        os.sched_getaffinity(0),
    )
    flags = ["--fast"] * (run != "plain") + ["--arch", args.arch] * bool(args.arch)
    command = [python, "-m", "recipe_gen", "exec", *flags, "--", python, "setup.py", "build"]
    env = {**os.environ, **SWITCHES, "PYTHONPATH": str(ROOT), "MAX_JOBS": str(len(cores))}
    env |= {"TMPDIR": str(kept), "SCCACHE_DIR": str(kept / "sccache")}
    source, start = _unpack(name, own, own / run), time.monotonic()
    with (own / f"{run}.log").open("w") as log:
        words = [*command, "--build-lib", "../lib"]
        process = subprocess.Popen(words, cwd=source, env=env, stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} did not build. See {log.name}.")
    return {
        "cpu": usage.ru_utime + usage.ru_stime,
        "wall": time.monotonic() - start,
        "peak": usage.ru_maxrss / 2**20,
        "cores": len(cores),
    }


def compare(own: Path) -> Result:
    totals = dict.fromkeys(("kernels", "kernels differ", "symbols", "symbols differ"), 0)
    totals |= {"weak": 0, "weak differ": 0}
    for plain in (own / "plain/lib").rglob("*.so"):
        fast = own / "cold" / plain.relative_to(own / "plain")
        sets = ((set(same.kernels(p).items()), *same.symbols(p)) for p in (plain, fast))
        for key, before, after in zip(("kernels", "symbols", "weak"), *sets, strict=True):
            totals[key] += len(before)
            totals[f"{key} differ"] += len(before ^ after)
    return totals


def check(name: str, own: Path) -> Result:
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (own / "cold/lib", ROOT)))}
    subprocess.run([sys.executable, "-m", "benchmarks.builds.checks", name], env=env, check=True)
    return {"passed": True}


def row(name: str, results: dict[str, Result]) -> list[str]:
    def ratio(key: str, run: str, unit: str = "s", digits: int = 0) -> str:
        if not {"plain", run} <= results.keys():
            return ""
        before, after = results["plain"][key], results[run][key]
        return f"{before:.{digits}f} / {after:.{digits}f} {unit} = {before / after:.1f}"

    five, found = "", results.get("compare", {})
    if {"plain", "cold", "other-python"} <= results.keys():
        plain, cold, other = (results[run]["cpu"] for run in ("plain", "cold", "other-python"))
        five = f"{other:.0f} s; {5 * plain / (cold + 4 * other):.1f}"
    differ = [
        f"{found[f'{k} differ']} of {found[k]}" if found else ""
        for k in ("kernels", "symbols", "weak")
    ]
    ratios = [ratio("cpu", "cold"), ratio("wall", "cold"), ratio("peak", "cold", "GB", 1)]
    return [name, *ratios, ratio("cpu", "warm"), five, *differ, "passed" * ("check" in results)]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", default=list(PROJECTS), help="any on the index")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=RUNS[:-1])
    parser.add_argument("--arch", help="default: that of `exec`")
    parser.add_argument("--other-python", help="another minor release, with the same torch")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    titles = ["Project", "CPU", "Wall", "Peak", "CPU, warm", "Next Python; five (extrapolated)"]
    rows = [[*titles, "Kernels that differ", "Symbols", "Weak symbols", "Ops"], ["---"] * 10]
    for name in args.only:
        own = args.folder / name
        for run in (run for run in args.runs if run != "other-python" or args.other_python):
            if (path := own / f"{run}.json").exists():
                continue
            if run in ("compare", "check"):
                result = compare(own) if run == "compare" else check(name, own)
            else:
                result = build(name, run, args)
            path.write_text(json.dumps(result))
        rows.append(row(name, {p.stem: json.loads(p.read_text()) for p in own.glob("*.json")}))
    print(*(f"| {' | '.join(cells)} |" for cells in rows), sep="\n")


if __name__ == "__main__":
    main()
