"""The `explain` command."""

import argparse
import sys

from recipe_gen.explain.report import explained


def run(args: argparse.Namespace) -> int:
    with open(sys.stdin.fileno() if args.log == "-" else args.log, "rb") as stream:
        text = explained(stream)
    encoding = sys.stdout.encoding or "utf-8"
    print((text or "No error was found in this log.").encode(encoding, "replace").decode(encoding))
    return int(bool(text))
