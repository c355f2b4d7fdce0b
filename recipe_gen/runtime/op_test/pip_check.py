"""`pip-check NAME...` is `pip check`, but takes a program on PATH for each NAME."""

from __future__ import annotations

import shutil
import subprocess
import sys


def main(names: list[str]) -> int:
    command = [sys.executable, "-m", "pip", "check"]
    check = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    excused = tuple(
        f" requires {name}, which is not installed." for name in names if shutil.which(name)
    )
    lines = check.stdout.splitlines()
    remaining = [line for line in lines if not line.endswith(excused)]
    print("\n".join(remaining) or "No broken requirements found.")
    if lines and not remaining:  # every complaint was excused
        return 0
    return check.returncode
