"""meta.yaml, for conda-build."""

from collections.abc import Sequence

from recipe_gen.files.output import NOTICE
from recipe_gen.formats import cuda_license
from recipe_gen.formats.conda import sections, yaml_text
from recipe_gen.formats.conda.yaml_text import Section, When
from recipe_gen.formats.selectors import META
from recipe_gen.model.conditions import Condition, all_of, any_of
from recipe_gen.model.entries import Jinja
from recipe_gen.model.plan import Output, Plan, Source
from recipe_gen.model.toolkits import release


def _statement(code: str) -> str:
    return "{% " + code + " %}"


def _driver_override(plan: Plan) -> list[str]:
    """It lasts as long as the builder's process, so `conda install` still sees the real machine."""
    releases = [variant.key for variant in plan.variants.values() if variant.toolkit]
    if plan.is_feedstock or not releases:
        return []
    newest = max(releases, key=release)
    return [
        "# The builder has to solve for __cuda with no driver. In a feedstock, the CI sets this.",
        _statement(f'set _ = os.environ.setdefault("CONDA_OVERRIDE_CUDA", "{newest}")'),
        "",
    ]


def _variant_and_build_number(plan: Plan) -> list[str]:
    """Sets `variant`, which starts the build string, and adds the variant's offset to `build`."""
    *preferred, any_cuda = plan.build_offsets
    lines = [
        "# The higher build number makes the solver prefer a CUDA build "
        "wherever __cuda is present.",
        _statement(f"if {META.spell(any_cuda.when)}"),
        _statement(f"set build = build + {any_cuda.amount}"),
        _statement('set variant = "cuda" ~ (cuda_compiler_version | replace(".", ""))'),
        _statement("else"),
        _statement('set variant = "cpu"'),
        _statement("endif"),
    ]
    for label in plan.manifest.build.labels:
        line = _statement(f'set variant = variant ~ "_{label.value}"')
        if selector := META.spell(label.when):
            line += f"  # [{selector}]"
        lines.append(line)
    if preferred:
        lines.append(
            "# It sees the driver, not the GPU, so the build for the most GPUs comes first."
        )
    for offset in preferred:
        lines += [
            _statement(f"if {META.spell(offset.when)}"),
            _statement(f"set build = build + {offset.amount - any_cuda.amount}"),
            _statement("endif"),
        ]
    return lines


def _header(plan: Plan) -> str:
    package = plan.manifest.package
    lines = [
        f"# {NOTICE}",
        _statement(f'set version = "{package.version}"'),
        _statement(f"set build = {package.build_number}"),
        "",
        *_driver_override(plan),
        *_variant_and_build_number(plan),
    ]
    if plan.has_jetson:
        lines.append(
            "# conda-build finds a variant key by its use in a selector:  # [arm_variant_type]"
        )
    return "\n".join(lines) + "\n"


def _source(source: Source) -> Section:
    """A selector applies to one line, so every line repeats the source's."""
    url, path = source.url, source.path
    if source.path and source.sha256:  # a local archive, which conda-build unpacks only as a URL
        url, path = source.path, None
    patches = [
        When(patch.value, META.spell(all_of(source.when, patch.when))) for patch in source.patches
    ]
    fields = {
        "url": url,
        "path": path,
        "git_url": source.git,
        "git_rev": source.rev,
        "sha256": source.sha256,
        "fn": source.file_name,
        "folder": source.folder,
        "patches": patches,
    }
    return {key: When(value, META.spell(source.when)) for key, value in fields.items() if value}


def _skip(rules: Sequence[Condition]) -> When | None:
    return When(True, META.spell(any_of(*rules))) if rules else None


def _build_string(output: Output) -> Jinja:
    if output.for_each_python:
        return Jinja("{{ variant }}_py{{ CONDA_PY }}h{{ PKG_HASH }}_{{ build }}")
    return Jinja("{{ variant }}_h{{ PKG_HASH }}_{{ build }}")


def _build(plan: Plan, output: Output) -> Section:
    needs = output.requirements
    return {
        "number": Jinja("{{ build }}"),
        "string": _build_string(output),
        "skip": _skip(plan.skip + output.skip),
        "python_version_independent": When(True, "is_abi3") if output.abi3 else None,
        # A solver prefers the build with the fewest features.
        "track_features": [
            When(f"{output.name}-p-{index}", META.spell(rule))
            for index, rule in enumerate(output.demote)
        ],
        "entry_points": sections.listed(output.entry_points, META),
        "run_exports": sections.meta_specs(needs.run_exports),
        "ignore_run_exports": sections.listed(needs.ignore_run_exports, META),
        "ignore_run_exports_from": sections.listed(needs.ignore_run_exports_from, META),
        "missing_dso_whitelist": sections.listed(output.missing_libraries, META),
    }


def _requirements(output: Output) -> Section:
    needs = output.requirements
    return {
        "build": sections.meta_specs(needs.build),
        "host": sections.meta_specs(needs.host),
        "run": sections.meta_specs(needs.run),
        "run_constrained": sections.meta_specs(needs.constraints),
    }


def _package_sections(plan: Plan, output: Output) -> Section:
    test = output.test
    return {
        "build": _build(plan, output),
        "requirements": _requirements(output),
        "test": {
            "files": sections.listed(test.files, META),
            "source_files": sections.listed(test.source_files, META),
            "requires": sections.meta_specs(test.requires),
            "imports": sections.listed(test.imports, META),
            "commands": sections.listed(test.commands, META),
        },
    }


def _files(plan: Plan, output: Output) -> list[When]:
    """Python's package links lib/python3.1 to its folder, and lib/python*/ would ship that link."""
    has_two_digit_minors = all(release(version) >= (3, 10) for version in plan.pythons)
    files = []
    for entry in output.files:
        pattern = entry.value
        if has_two_digit_minors:
            pattern = pattern.replace("lib/python*/", "lib/python3.??*/")
        files.append(When(pattern, META.spell(entry.when)))
    return files


def _about(plan: Plan, output: Output | None = None) -> Section:
    package = plan.manifest.package
    return {
        "home": package.homepage,
        "dev_url": package.repository,
        "doc_url": package.documentation,
        "summary": package.summary,
        "description": package.description,
        "license": package.license,
        "license_file": sections.listed(cuda_license.license_files(plan, output), META),
    }


def _output(plan: Plan, output: Output) -> Section:
    section: Section = {
        "name": output.name,
        "script": sections.script_file(plan, output.script) if output.script else None,
        "files": _files(plan, output),
        **_package_sections(plan, output),
    }
    if output.is_metapackage and plan.has_cuda:
        # It may be packed before any script has fetched NVIDIA's licence, and needs none.
        section["about"] = _about(plan, output)
    return section


def _multi_output_sections(plan: Plan) -> Section:
    """The top level holds the build that outputs share, if they do."""
    shared = plan.shared_build
    skip = plan.skip + shared.skip if shared else plan.skip
    return {
        "build": {"number": Jinja("{{ build }}"), "skip": _skip(skip)},
        "requirements": _requirements(shared) if shared else None,
        "outputs": [_output(plan, output) for output in plan.outputs],
    }


def text(plan: Plan) -> str:
    main = plan.outputs[0]
    if len(plan.outputs) == 1:
        name, body = main.name, _package_sections(plan, main)
    else:
        name, body = f"{main.name}-split", _multi_output_sections(plan)
    sources = [_source(source) for source in plan.sources]
    recipe = {
        "package": {"name": name, "version": Jinja('"{{ version }}"')},
        "source": sources[0] if len(sources) == 1 else sources,
        **body,
        "about": _about(plan),
        "extra": sections.extra(plan),
    }
    return f"{_header(plan)}\n{yaml_text.dump(recipe)}"
