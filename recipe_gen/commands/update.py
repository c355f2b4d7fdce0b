"""The `update` command."""

import argparse

from recipe_gen.feedstock.update import update


def run(args: argparse.Namespace) -> int:
    print(*update(args.project, args.to, no_sandbox=args.no_sandbox), sep="\n")
    return 0
