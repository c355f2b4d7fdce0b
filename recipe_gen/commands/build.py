"""The `build` command."""

import argparse

from recipe_gen.building import conda_packages
from recipe_gen.commands._flags import matrix_flags


def run(args: argparse.Namespace) -> int:
    request = conda_packages.Request(
        project=args.project,
        output=args.output,
        format=args.format,
        flags=matrix_flags(args),
        force=args.force,
        no_sandbox=args.no_sandbox,
    )
    result = conda_packages.build(request)
    for package in result.packages:
        print(package)
    return 0 if result.is_ok else 1
