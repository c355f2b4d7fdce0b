"""`record-archs PACKAGE ARCHS` takes an arch list that is known only at build time.

It writes the list into the package, for the op test, and prints the variables to export.
"""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from pathlib import Path

from ..archs import parse
from .expectations import record_path


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("package")
    parser.add_argument("archs")
    parser.add_argument("--floor", default="1.0")
    parser.add_argument("--like", nargs=2, action="append", default=[], metavar=("NAME", "SAMPLE"))
    parser.add_argument("--batch", action="store_true", help="print them for cmd")
    args = parser.parse_args(arguments)
    try:
        archs = parse(args.archs, cmake=True).narrowed(f">={args.floor}")
    except ValueError as error:
        sys.exit(f"error: {error}")
    if not archs.native:
        sys.exit(f"error: no arch in {args.archs} reaches the project's floor, {args.floor}.")
    record = Path(os.environ["PREFIX"], record_path(args.package))
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(" ".join(archs.targets) + "\n", encoding="utf-8")
    for name, value in archs.variables(dict(args.like)).items():
        print(f'set "{name}={value}"' if args.batch else f"export {name}={shlex.quote(value)}")
    return 0
