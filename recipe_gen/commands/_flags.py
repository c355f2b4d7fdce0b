"""Reads the flags that several commands have."""

import argparse

from recipe_gen.model import matrix


def matrix_flags(args: argparse.Namespace) -> matrix.Flags:
    archs = " ".join(args.archs) if args.archs else None
    return matrix.Flags(args.cuda, args.python, args.platform, args.torch, archs)
