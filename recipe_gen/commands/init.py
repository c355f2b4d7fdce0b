"""The `init` command."""

import argparse

from recipe_gen.discovery import drafting
from recipe_gen.errors import InputError
from recipe_gen.model import manifest


def run(args: argparse.Namespace) -> int:
    path = args.output / manifest.FILE_NAME
    if path.exists() and not args.force:
        raise InputError(f"{path} exists. Choose another folder with -o, or pass --force.")
    todos = drafting.write(args.source, path, no_sandbox=args.no_sandbox)
    print(f"Wrote {path}. To settle before rendering:", *todos, sep="\n")
    return 0
