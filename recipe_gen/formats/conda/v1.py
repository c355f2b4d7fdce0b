"""recipe.yaml, for rattler-build."""

import itertools
import re
from typing import Any

from recipe_gen.files.output import NOTICE
from recipe_gen.formats import build_script, cuda_license
from recipe_gen.formats.conda import sections, yaml_text
from recipe_gen.formats.conda.yaml_text import When
from recipe_gen.formats.selectors import V1
from recipe_gen.model.conditions import CPU, CUDA, Condition, Entry
from recipe_gen.model.entries import Jinja
from recipe_gen.model.plan import Output, Plan, Script, Source, Test

_OPPOSITES = {V1(CUDA): V1(CPU), V1(CPU): V1(CUDA)}


def _translated(value: Any) -> Any:
    """Jinja as ${{ }}, and selectors as if/then."""
    if isinstance(value, Jinja):
        return Jinja(value.text.replace("${{", "{{").replace("{{", "${{"))
    if isinstance(value, str) and "{" in value:
        # Here Jinja runs after YAML, so a brace stays text only as the result of an expression.
        return value.replace("{", "${{ '{' }}")
    if isinstance(value, dict):
        return {key: _translated(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items: list[Any] = []
    open_selector = None
    for selector, group in itertools.groupby(value, lambda item: getattr(item, "selector", None)):
        values = [_translated(item.value if isinstance(item, When) else item) for item in group]
        if selector and open_selector and _OPPOSITES.get(selector) == open_selector:
            items[-1]["else"], open_selector = values, None  # as conda-forge's bot would make it
        else:
            items += [{"if": Jinja(selector), "then": values}] if selector else values
            open_selector = selector
    return items


def _context(plan: Plan) -> dict[str, Any]:
    """The bot resets the first key that is called `build` or `number`."""
    package = plan.manifest.package
    number = "".join(f"build + {e.value} if {V1(e.when)} else " for e in plan.build_offsets)
    name = f'"cpu" if {V1(CPU)} else "cuda" ~ (cuda_compiler_version | replace(".", ""))'
    for label in plan.manifest.build.labels:
        name = f'({name}) ~ ("_{label.value}" if {V1(label.when) or "true"} else "")'
    return {
        "version": package.version,
        "build": package.build_number,
        "number": Jinja(f"{{{{ {number}build }}}}"),
        "variant": Jinja(f"{{{{ {name} }}}}"),
        # conda-smithy finds this variant key only by its use here.
        "arm_variant": Jinja('{{ arm_variant_type | default("None") }}')
        if plan.has_jetson
        else None,
    }


def _source(source: Source) -> When:
    is_tag = isinstance(source.rev, Jinja) or not re.fullmatch(r"[0-9a-f]{7,40}", source.rev or "")
    fields = {
        "url": source.url,
        "path": source.path,
        "git": source.git,
        "tag" if is_tag else "rev": source.rev,
        "sha256": source.sha256,
        "file_name": source.file_name,
        "target_directory": source.folder,
        "patches": sections.listed(source.patches, V1),
    }
    return When(fields, V1(source.when))


def _skip(rules: list[Condition]) -> list[Jinja]:
    return [Jinja(V1(rule)) for rule in rules]


def _script(plan: Plan, script: Script, **more: Jinja) -> dict[str, Any]:
    keys = ["cuda_compiler_version", *build_script.variant_keys(plan, script)]
    values = (
        f"{{{{ {key} }}}}" if key == keys[0] else f'{{{{ {key} | default("") }}}}' for key in keys
    )
    # With `env` and no `file`, rattler-build would run nothing and make an empty package.
    return {
        "file": sections.script_file(plan, script),
        "env": {**dict(zip(keys, map(Jinja, values), strict=True)), **more},
    }


def _tests(test: Test) -> list[dict[str, Any]]:
    # A `python` test cannot have requirements of its own, so the imports join the script.
    imports = [Entry(f'python -c "import {entry.value}"', entry.when) for entry in test.imports]
    script_test = {
        "files": {
            "recipe": sections.listed(test.files, V1),
            "source": sections.listed(test.source_files, V1),
        },
        "requirements": {"run": sections.specs(test.requires, V1)},
        "script": sections.listed(imports + test.commands, V1),
    }
    return [script_test] if script_test["script"] else []


def _requirements(output: Output) -> dict[str, Any]:
    needs = {name: sections.specs(entries, V1) for name, entries in output.requirements.items()}
    return {
        **{name: needs.get(name) for name in ("build", "host", "run")},
        "run_constraints": needs.get("constraints"),
        "run_exports": needs.get("run_exports"),
        "ignore_run_exports": {
            "by_name": needs.get("ignore_run_exports"),
            "from_package": needs.get("ignore_run_exports_from"),
        },
    }


def _package(plan: Plan, output: Output, top: dict[str, Any]) -> dict[str, Any]:
    """`top` is what the recipe's top level would say of the build."""
    python = "py{{ python | version_to_buildstring }}" if output.for_each_python else ""
    steps = " + ".join(f"(1 if {V1(rule)} else 0)" for rule in output.demote)
    build = {
        "number": top.get("number"),
        "string": Jinja(f"{{{{ variant }}}}_{python}h{{{{ hash }}}}_{{{{ number }}}}"),
        "skip": _skip(plan.skip + output.skip) if top or output.skip else None,
        "script": _script(plan, output.script)
        if output.script
        else ("exit 0" if plan.has_windows else "true")
        if output.is_metapackage
        else None,
        "files": sections.listed(output.files, V1),
        "variant": {"down_prioritize_variant": Jinja(f"{{{{ {steps} }}}}") if steps else None},
        "python": {
            "version_independent": Jinja("{{ is_abi3 }}") if output.abi3 else None,
            "entry_points": sections.listed(output.entry_points, V1),
        },
        "dynamic_linking": {"missing_dso_allowlist": sections.listed(output.missing_libraries, V1)},
    }
    return {"build": build, "requirements": _requirements(output), "tests": _tests(output.test)}


def _license_files(plan: Plan) -> list[When]:
    return sections.listed(cuda_license.license_files(plan), V1)


def _several(plan: Plan, top: dict[str, Any]) -> dict[str, Any]:
    outputs: list[dict[str, Any]] = []
    staging = f"{plan.outputs[0].name}-build"
    if (shared := plan.shared_build) and shared.script:
        # A staging build is no package's, so rattler-build does not set that.
        script = {"script": _script(plan, shared.script, PKG_VERSION=Jinja("{{ version }}"))}
        outputs.append(
            {"staging": {"name": staging}, "build": script, "requirements": _requirements(shared)}
        )
    for output in plan.outputs:
        inherit = {"from": staging, "run_exports": False} if output.files else None
        package: dict[str, Any] = {"package": {"name": output.name}, "inherit": inherit}
        package |= _package(plan, output, {})
        if plan.has_cuda and not output.is_metapackage:
            package["about"] = {"license_file": _license_files(plan)}
        outputs.append(package)
    return {"build": {**top, "skip": _skip(plan.skip)}, "outputs": outputs}


def text(plan: Plan) -> str:
    first, *others = plan.outputs
    sources, top = list(map(_source, plan.sources)), {"number": Jinja("{{ number }}")}
    is_plain = len(sources) == 1 and not sources[0].selector
    # Each output has a folder of its own, and a metapackage's has no licence of NVIDIA's.
    licenses = [When(name, "") for name in plan.manifest.package.license_files]
    if not others:
        licenses = _license_files(plan)
    recipe = {
        "context": _context(plan),
        "recipe" if others else "package": {"name": first.name, "version": Jinja("{{ version }}")},
        "source": sources[0].value if is_plain else sources,
        **(_several(plan, top) if others else _package(plan, first, top)),
        "about": sections.about(plan, licenses, "homepage", "repository", "documentation"),
        "extra": sections.extra(plan),
    }
    return f"# {NOTICE}\nschema_version: 1\n\n{yaml_text.dump(_translated(recipe))}"
