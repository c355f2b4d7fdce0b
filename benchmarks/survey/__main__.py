"""python -m benchmarks.survey FOLDER [--only NAME...] [--projects FILE]

Runs `recipe-gen init` on each project's sdist and judges the draft. It keeps the sdists in FOLDER,
and the drafts in FOLDER/drafts. A difference that starts with ! has no TODO that covers it.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from packaging.utils import canonicalize_name

from benchmarks.survey import facts, judge
from recipe_gen.model.manifest import FILE_NAME

HERE = Path(__file__).resolve().parent
REFUSED = 2  # the exit code of an input error
MAX_REASONS = 8  # in a row, unless projects are named


def _saved_sdist(name: str, version: str, folder: Path) -> Path | None:
    file_name = canonicalize_name(f"{name}-{version}.tar.gz")
    for path in folder.iterdir():
        if canonicalize_name(path.name) == file_name:
            return path
    return None


def _sdist(name: str, version: str, folder: Path) -> Path:
    if not _saved_sdist(name, version, folder):
        # An sdist may ask for a newer Python than this one, and init does not mind.
        options = ["--no-binary", "--python-version", "3.13", "-d", str(folder)]
        command = [sys.executable, "-m", "unearth", *options, f"{name}=={version}"]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
    if path := _saved_sdist(name, version, folder):
        return path
    raise SystemExit(f"The sdist of {name} {version} could not be fetched. Put it in {folder}.")


def survey(name: str, project: facts.Project, folder: Path) -> tuple[float, judge.Judgement]:
    """Returns the seconds that `init` took, and the judgement on its draft."""
    sdist = _sdist(project.pypi or name, project.version, folder)
    output = folder / "drafts" / name
    shutil.rmtree(output, ignore_errors=True)
    command = [sys.executable, "-m", "recipe_gen", "init", str(sdist), "-o", str(output), "--force"]
    env = {**os.environ, "PYTHONPATH": str(HERE.parents[1])}
    start = time.monotonic()
    process = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    seconds = time.monotonic() - start

    if process.returncode == 0:
        return seconds, judge.judge(project, output / FILE_NAME)
    error = " ".join(process.stderr.split())
    if process.returncode != REFUSED:
        return seconds, judge.Judgement("refused wrongly", [f"crashed: {error[-120:]}"])
    verdict = "refused rightly" if project.refuse else "refused wrongly"
    return seconds, judge.Judgement(verdict, [error[:160]])


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cell.replace('|', ' or ') for cell in cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", metavar="NAME", help="also lists every difference")
    parser.add_argument("--projects", type=Path, default=HERE / "projects.toml", metavar="FILE")
    args = parser.parse_args()
    projects = facts.load(args.projects)
    if unknown := set(args.only or ()) - projects.keys():
        parser.error(f"{args.projects} has no {min(unknown)}. It has {', '.join(projects)}.")
    chosen = {name: projects[name] for name in args.only or projects}
    args.folder.mkdir(parents=True, exist_ok=True)

    totals: Counter[str] = Counter()
    print("| Project | Builder | Seconds | Verdict | Differences |\n|---|---|--:|---|---|")
    for name, project in chosen.items():
        seconds, (verdict, reasons) = survey(name, project, args.folder)
        totals[verdict] += 1
        if not args.only and len(reasons) > MAX_REASONS:
            reasons = [*reasons[:MAX_REASONS], f"{len(reasons) - MAX_REASONS} more"]
        _print_row(name, project.builder, f"{seconds:.1f}", verdict, "; ".join(reasons))
    print("\n" + ", ".join(f"{totals[verdict]} {verdict}" for verdict in judge.VERDICTS))
    if buildable := [project for project in chosen.values() if not project.refuse]:
        share = totals["right"] / len(buildable)
        print(f"Right on {share:.0%} of the {len(buildable)} that can be built")


if __name__ == "__main__":
    main()
