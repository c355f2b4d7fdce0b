"""What meta.yaml and recipe.yaml say alike."""

import re
from collections.abc import Iterable
from typing import Any

from recipe_gen.formats.conda.yaml_text import When
from recipe_gen.formats.selectors import Dialect
from recipe_gen.model.conditions import Entry
from recipe_gen.model.entries import Jinja
from recipe_gen.model.plan import Plan, Script

_PINNED = re.compile(r"^(\S+ +(?:==)?\{\{ *\w+ *\}\})(\.\*)?(?= |$)")
_PIN_NAMES = {"lower_bound": "min_pin", "upper_bound": "max_pin"}  # rattler-build's, conda-build's


def listed(entries: Iterable[Entry], dialect: Dialect) -> list[When]:
    return [When(entry.value, dialect(entry.when)) for entry in entries]


def specs(entries: Iterable[Entry], dialect: Dialect) -> list[When]:
    """rattler-build needs ".*" after a pinned version, which conda-build refuses."""
    is_v1 = dialect.compares_versions

    def spelt(text: str) -> str:
        for new, old in _PIN_NAMES.items():
            text = re.sub(rf"\b({new}|{old})(?= *= *['\"]x)", new if is_v1 else old, text)
        return _PINNED.sub(r"\1.*" if is_v1 else r"\1", text.replace(" =={{", " {{"))

    return listed(
        (
            Entry(Jinja(spelt(e.value.text)), e.when) if isinstance(e.value, Jinja) else e
            for e in entries
        ),
        dialect,
    )


def script_file(plan: Plan, script: Script) -> str | Jinja:
    if not plan.has_windows:
        return f"{script.name}.sh"
    if len(plan.platforms) == 1:
        return f"{script.name}.bat"
    return Jinja(f'{script.name}.{{{{ "bat" if win else "sh" }}}}')


def about(
    plan: Plan, license_files: list[When], homepage: str, repository: str, documentation: str
) -> dict[str, Any]:
    """The last three arguments are the format's names for those keys."""
    package = plan.manifest.package
    return {
        homepage: package.homepage,
        repository: package.repository,
        documentation: package.documentation,
        "summary": package.summary,
        "description": package.description,
        "license": package.license,
        "license_file": license_files,
    }


def extra(plan: Plan) -> dict[str, Any]:
    package = plan.manifest.package
    name = package.name if plan.outputs[1:] else None
    return {"feedstock-name": name, "recipe-maintainers": package.maintainers}
