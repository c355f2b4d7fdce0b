"""The `audit` command."""

import argparse
import json
from pathlib import Path

from recipe_gen.audit import inputs, promises, report
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.rules import RULES
from recipe_gen.errors import InputError
from recipe_gen.files import output


def _older_build(path: Path) -> Package:
    package, *others = inputs.read(path).values()
    if others:
        raise InputError(f"--against {path} holds {len(others) + 1} packages. Name one of them.")
    if not package.holders:
        raise InputError(f"--against {path} has no native file to compare. Name an older build.")
    return package


def run(args: argparse.Namespace) -> int:
    project, given = None, [args.path, *filter(None, [args.against])]
    if args.manifest:
        from recipe_gen.model import loading

        given.append(loading.locate(args.manifest))
        project = loading.load(given[-1])
    waivers = project.waivers if project else []
    for waiver in waivers:
        if waiver.rule not in RULES:
            raise InputError(f"a waiver names the rule {waiver.rule!r}. Known: {', '.join(RULES)}.")
    if args.html and args.html.resolve() in [path.resolve() for path in given]:
        raise InputError(f"--html would overwrite {args.html}, which is an input.")
    if args.prefix and not args.prefix.is_dir():
        raise InputError(f"--prefix {args.prefix} is not a folder. Name an environment's root.")
    packages = inputs.read(args.path)
    bystanders = inputs.bystanders(packages)
    old = _older_build(args.against) if args.against else None
    if old and len(packages) - len(bystanders) > 1:
        raise InputError(
            f"--against compares one package, and {args.path} holds several. Name one."
        )
    arch = args.archs and " ".join(args.archs)
    reports = {}
    for name, package in packages.items():
        if name in bystanders:
            reports[name] = report.build(package, promises.Promises(), waivers)
            continue
        if args.prefix and package.is_for_windows:
            raise InputError(f"--prefix follows Linux's loader, and {package.path} is for Windows.")
        promised = promises.gather(package, arch, project, args.cuda)
        promised = promised._replace(prefix=args.prefix, old=old, must_be_examined=True)
        reports[name] = report.build(package, promised, waivers)
    if list(reports) == [inputs.ITSELF]:
        result = reports[inputs.ITSELF]
    else:
        result = report.combine(args.path.resolve().name, reports)
    if args.html:
        output.replace({args.html: report.page(result).encode(errors="replace")})
    print(json.dumps(result, indent=2) if args.json else report.text(result))
    return int(not result["ok"])
