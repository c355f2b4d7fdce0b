"""The `adopt` command."""

import argparse

from recipe_gen.feedstock.adopt.adoption import adopt


def run(args: argparse.Namespace) -> int:
    is_up_to_date = adopt(args.feedstock, args.runtime, only_check=args.check)
    return 0 if is_up_to_date else 1
