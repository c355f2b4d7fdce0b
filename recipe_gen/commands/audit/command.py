"""The `audit` command."""

import argparse
import json

from recipe_gen import output
from recipe_gen.binaries import facts
from recipe_gen.commands.audit import promises, report
from recipe_gen.commands.audit.rules import RULES
from recipe_gen.errors import InputError


def run(args: argparse.Namespace) -> int:
    project, inputs = None, [args.path, *filter(None, [args.against])]
    if args.manifest:
        from recipe_gen.model import loading

        inputs.append(loading.locate(args.manifest))
        project = loading.load(inputs[-1])
    waivers = project.waivers if project else []
    for waiver in waivers:
        if waiver.rule not in RULES:
            raise InputError(f"a waiver names the rule {waiver.rule!r}. Known: {', '.join(RULES)}.")
    if args.html and args.html.resolve() in [path.resolve() for path in inputs]:
        raise InputError(f"--html would overwrite {args.html}, which is an input.")
    if args.prefix and not args.prefix.is_dir():
        raise InputError(f"--prefix {args.prefix} is not a folder. Name an environment's root.")
    package = facts.read(args.path)
    if args.prefix and package.is_for_windows:
        raise InputError(f"--prefix follows Linux's loader, and {args.path} is for Windows.")
    arch = args.archs and " ".join(args.archs)
    promised = promises.gather(package, arch, project, args.cuda)
    promised = promised._replace(prefix=args.prefix, old=args.against and facts.read(args.against))
    result = report.build(package, promised, waivers)
    if args.html:
        output.replace({args.html: report.page(result).encode(errors="replace")})
    print(json.dumps(result, indent=2) if args.json else report.text(result))
    return int(not result["ok"])
