"""The `explain` command."""

import argparse
import sys

from recipe_gen.explain.report import explained


def run(args: argparse.Namespace) -> int:
    source = sys.stdin.fileno() if args.log == "-" else args.log
    with open(source, "rb") as stream:
        text = explained(stream)
    if text is None:
        print("No error was found in this log.")
        return 0
    encoding = sys.stdout.encoding or "utf-8"  # a log may have characters that the terminal lacks
    print(text.encode(encoding, "replace").decode(encoding))
    return 1
