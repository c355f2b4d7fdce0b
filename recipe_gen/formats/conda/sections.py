"""The parts that meta.yaml and recipe.yaml write alike, or nearly so."""

import re
from collections.abc import Callable, Iterable

from recipe_gen.formats.conda.yaml_text import Section, When
from recipe_gen.formats.selectors import META, V1, Dialect
from recipe_gen.model.conditions import Entry
from recipe_gen.model.entries import Jinja
from recipe_gen.model.plan import Plan, Script

# As in `mpi {{ mpi }}`, with or without `.*` after it.
_PINNED_TO_VARIABLE = re.compile(r"^(\S+ +(?:==)?\{\{ *\w+ *\}\})(\.\*)?(?= |$)")


def listed(entries: Iterable[Entry], dialect: Dialect) -> list[When]:
    return [When(entry.value, dialect.spell(entry.when)) for entry in entries]


def _with_pin_argument_renamed(spec: str, old: str, new: str) -> str:
    """Only where its value is a pattern like 'x.x'. With a version, it has one name in both."""
    return re.sub(rf"\b{old}(?= *= *['\"]x)", new, spec)


def _with_version_suffix(spec: str, suffix: str) -> str:
    return _PINNED_TO_VARIABLE.sub(rf"\1{suffix}", spec.replace(" =={{", " {{"))


def _for_conda_build(spec: str) -> str:
    spec = _with_pin_argument_renamed(spec, "lower_bound", "min_pin")
    spec = _with_pin_argument_renamed(spec, "upper_bound", "max_pin")
    return _with_version_suffix(spec, "")  # it refuses .* after a variant key's value


def _for_rattler_build(spec: str) -> str:
    spec = _with_pin_argument_renamed(spec, "min_pin", "lower_bound")
    spec = _with_pin_argument_renamed(spec, "max_pin", "upper_bound")
    return _with_version_suffix(spec, ".*")


def _specs(entries: Iterable[Entry], dialect: Dialect, respell: Callable[[str], str]) -> list[When]:
    """A requirement in Jinja may be written for either builder, so it is respelt for this one."""
    specs = []
    for entry in entries:
        spec = entry.value
        if isinstance(spec, Jinja):
            spec = Jinja(respell(spec.text))
        specs.append(When(spec, dialect.spell(entry.when)))
    return specs


def meta_specs(entries: Iterable[Entry]) -> list[When]:
    return _specs(entries, META, _for_conda_build)


def v1_specs(entries: Iterable[Entry]) -> list[When]:
    return _specs(entries, V1, _for_rattler_build)


def script_file(plan: Plan, script: Script) -> str | Jinja:
    if not plan.has_windows:
        return f"{script.name}.sh"
    if len(plan.platforms) == 1:
        return f"{script.name}.bat"
    return Jinja(script.name + '.{{ "bat" if win else "sh" }}')


def extra(plan: Plan) -> Section:
    package = plan.manifest.package
    return {
        "feedstock-name": package.name if len(plan.outputs) > 1 else None,
        "recipe-maintainers": package.maintainers,
    }
