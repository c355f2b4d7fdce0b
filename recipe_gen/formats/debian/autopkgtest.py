"""debian/tests: each variant's op test, and the manifest's own tests."""

from recipe_gen.files.output import NOTICE
from recipe_gen.formats import bash_text
from recipe_gen.formats.debian import control, names, profiles
from recipe_gen.model.conditions import Entry
from recipe_gen.model.plan import Plan
from recipe_gen.model.runtime_package import DATA_FILE, FOLDER
from recipe_gen.model.runtime_use import UNPACKERS
from recipe_gen.model.variant import Variant


def _paragraph(plan: Plan, variant: Variant) -> str:
    manifest = plan.manifest
    specs = names.values_for(variant, manifest.test.requires)
    if variant.toolkit:
        specs = [*UNPACKERS, *specs]
    restrictions = "allow-stderr"
    if profiles.name(plan, variant):  # its package may not have been built
        restrictions += ", skip-not-installable"
    fields = {
        "Test-Command": f"bash debian/tests/ops {variant.key}",
        "Features": f"test-name={variant.backend}",
        "Depends": [names.binary_package(manifest, variant), *names.relations(manifest, specs)],
        "Restrictions": restrictions,
    }
    return control.paragraph(fields)


def control_text(plan: Plan) -> str:
    paragraphs = [_paragraph(plan, variant) for variant in plan.variants.values()]
    return f"# {NOTICE}\n" + "\n".join(paragraphs)


def _for_its_variants(plan: Plan, command: Entry) -> list[str]:
    """Runs a command in the variants that its condition allows. $1 names the variant."""
    labels = [
        label for label, variant in plan.variants.items() if names.values_for(variant, [command])
    ]
    if not labels:
        return []
    if len(labels) == len(plan.variants):
        return [command.value]
    return [f'case "$1" in {" | ".join(labels)})', f"  {command.value}", "esac"]


def script_text(plan: Plan) -> str:
    test = plan.manifest.test
    lines = [
        *bash_text.HEADER,
        'cd "$(dirname "$0")"  # away from the source, so that the installed package is tested',
        'python() { python3 "$@"; }',
        "",
        f'python -B ../{FOLDER} test ../{DATA_FILE} "$1"',
    ]
    imports = [Entry(f"python -c 'import {entry.value}'", entry.when) for entry in test.imports]
    for command in imports + test.commands:
        lines += _for_its_variants(plan, command)
    return "\n".join(lines) + "\n"
