"""meta.yaml, for conda-build."""

from collections.abc import Iterator
from typing import Any

from recipe_gen.files.output import NOTICE
from recipe_gen.formats import cuda_license
from recipe_gen.formats.conda import sections, yaml_text
from recipe_gen.formats.conda.yaml_text import When
from recipe_gen.formats.selectors import META
from recipe_gen.model.conditions import Condition, all_of, any_of
from recipe_gen.model.entries import Jinja
from recipe_gen.model.plan import Output, Plan, Source
from recipe_gen.model.toolkits import release


def _driver_override(plan: Plan) -> list[str]:
    """It lasts as long as the builder's process, so `conda install` still sees the real machine."""
    releases = [variant.key for variant in plan.variants.values() if variant.toolkit]
    if plan.is_feedstock or not releases:
        return []
    newest = max(releases, key=release)
    return [
        "# The builder has to solve for __cuda with no driver. In a feedstock, the CI sets this.",
        f'{{% set _ = os.environ.setdefault("CONDA_OVERRIDE_CUDA", "{newest}") %}}',
        "",
    ]


def _header(plan: Plan) -> Iterator[str]:
    package, (*ahead, usual) = plan.manifest.package, plan.build_offsets
    yield f"# {NOTICE}"
    yield f'{{% set version = "{package.version}" %}}'
    yield f"{{% set build = {package.build_number} %}}"
    yield ""
    yield from _driver_override(plan)
    yield (
        "# The higher build number makes the solver prefer a CUDA build wherever __cuda is present."
    )
    yield f"{{% if {META(usual.when)} %}}"
    yield f"{{% set build = build + {usual.value} %}}"
    yield '{% set variant = "cuda" ~ (cuda_compiler_version | replace(".", "")) %}'
    yield "{% else %}"
    yield '{% set variant = "cpu" %}'
    yield "{% endif %}"
    for label in plan.manifest.build.labels:
        selector = f"  # [{META(label.when)}]" if META(label.when) else ""
        yield f'{{% set variant = variant ~ "_{label.value}" %}}{selector}'
    if ahead:
        yield "# It sees the driver, not the GPU, so the build for the most GPUs comes first."
    for entry in ahead:
        yield f"{{% if {META(entry.when)} %}}"
        yield f"{{% set build = build + {entry.value - usual.value} %}}"
        yield "{% endif %}"
    if plan.has_jetson:
        yield "# conda-build finds a variant key by its use in a selector:  # [arm_variant_type]"


def _source(source: Source) -> dict[str, Any]:
    """A selector applies to one line, so each line has the source's."""
    is_archive = source.path and source.sha256
    fields = {
        "url": source.path if is_archive else source.url,
        "path": None if is_archive else source.path,
        "git_url": source.git,
        "git_rev": source.rev,
        "sha256": source.sha256,
        "fn": source.file_name,
        "folder": source.folder,
    }
    patches = [When(p.value, META(all_of(source.when, p.when))) for p in source.patches]
    given = {**fields, "patches": patches}.items()
    return {key: When(value, META(source.when)) for key, value in given if value}


def _skip(rules: list[Condition]) -> When | None:
    return When(True, META(any_of(*rules))) if rules else None


def _build(output: Output, skip: list[Condition]) -> dict[str, Any]:
    python = "py{{ CONDA_PY }}" if output.for_each_python else ""
    needs = output.requirements
    return {
        "number": Jinja("{{ build }}"),
        "string": Jinja(f"{{{{ variant }}}}_{python}h{{{{ PKG_HASH }}}}_{{{{ build }}}}"),
        "skip": _skip(skip + output.skip),
        "python_version_independent": When(True, "is_abi3") if output.abi3 else None,
        "track_features": [
            When(f"{output.name}-p-{n}", META(rule)) for n, rule in enumerate(output.demote)
        ],
        "entry_points": sections.listed(output.entry_points, META),
        "run_exports": sections.specs(needs["run_exports"], META),
        "ignore_run_exports": sections.listed(needs["ignore_run_exports"], META),
        "ignore_run_exports_from": sections.listed(needs["ignore_run_exports_from"], META),
        "missing_dso_whitelist": sections.listed(output.missing_libraries, META),
    }


def _requirements(output: Output) -> dict[str, Any]:
    names = {"build": "build", "host": "host", "run": "run", "constraints": "run_constrained"}
    return {
        key: sections.specs(output.requirements.get(ours, ()), META) for ours, key in names.items()
    }


def _package(output: Output, skip: list[Condition]) -> dict[str, Any]:
    test = output.test
    return {
        "build": _build(output, skip),
        "requirements": _requirements(output),
        "test": {
            "files": sections.listed(test.files, META),
            "source_files": sections.listed(test.source_files, META),
            "requires": sections.specs(test.requires, META),
            "imports": sections.listed(test.imports, META),
            "commands": sections.listed(test.commands, META),
        },
    }


def _files(plan: Plan, output: Output) -> list[When]:
    """Python's package links lib/python3.1 to its folder, and conda-build would ship that link."""
    has_two_digits = all(len(version) > len("3.9") for version in plan.pythons)
    folder = "lib/python3.??*/" if has_two_digits else "lib/python*/"
    return [When(e.value.replace("lib/python*/", folder), META(e.when)) for e in output.files]


def _about(plan: Plan, output: Output | None = None) -> dict[str, Any]:
    licenses = sections.listed(cuda_license.license_files(plan, output), META)
    return sections.about(plan, licenses, "home", "dev_url", "doc_url")


def _several(plan: Plan) -> dict[str, Any]:
    """The top level holds the build that outputs share, if they do."""
    shared = plan.shared_build
    outputs = [
        {
            "name": output.name,
            "script": output.script and sections.script_file(plan, output.script),
            "files": _files(plan, output),
            **_package(output, plan.skip),
            # It may be packed before any script has fetched NVIDIA's licence, and needs none.
            "about": _about(plan, output) if output.is_metapackage and plan.has_cuda else None,
        }
        for output in plan.outputs
    ]
    return {
        "build": {
            "number": Jinja("{{ build }}"),
            "skip": _skip(plan.skip + (shared.skip if shared else [])),
        },
        "requirements": shared and _requirements(shared),
        "outputs": outputs,
    }


def text(plan: Plan) -> str:
    first, *others = plan.outputs
    sources = list(map(_source, plan.sources))
    recipe = {
        "package": {
            "name": first.name + "-split" * bool(others),
            "version": Jinja('"{{ version }}"'),
        },
        "source": sources if sources[1:] else sources[0],
        **(_several(plan) if others else _package(first, plan.skip)),
        "about": _about(plan),
        "extra": sections.extra(plan),
    }
    return "\n".join(_header(plan)) + "\n\n" + yaml_text.dump(recipe)
