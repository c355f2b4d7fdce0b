"""The test section of each package: the op test, `pip check`, and the manifest's own tests."""

from collections.abc import Sequence

from recipe_gen.model import runtime_package, runtime_use, windows
from recipe_gen.model.conditions import (
    ALWAYS,
    CUDA,
    JETSON,
    UNIX,
    WIN,
    Condition,
    Entry,
    all_of,
    negated,
)
from recipe_gen.model.entries import Jinja
from recipe_gen.model.manifest import Manifest, Output
from recipe_gen.model.plan import Test
from recipe_gen.model.requirements import ANY_PYTHON, unique
from recipe_gen.model.variant import Variant


def _in_each_shell(
    variants: Sequence[Variant], for_bash: str, for_cmd: str, when: Condition = ALWAYS
) -> list[Entry]:
    """One command in two spellings, which may hold Jinja."""
    if not windows.is_among(variants):
        return [Entry(Jinja(for_bash), when)]
    return [Entry(Jinja(for_bash), all_of(when, UNIX)), Entry(Jinja(for_cmd), all_of(when, WIN))]


def _runtime_command(
    manifest: Manifest, variants: Sequence[Variant], arguments: str, when: Condition = ALWAYS
) -> list[Entry]:
    """A test command that runs recipe-gen-runtime. `arguments` may hold Jinja."""
    if manifest.build.runtime == "carried":
        return [Entry(Jinja(f"python -B {runtime_package.FOLDER} {arguments}"), when)]
    folder = runtime_package.INSTALLED_FOLDER
    for_bash = f'python -B "${{PREFIX}}/{folder}" {arguments}'
    for_cmd = f'python -B "%PREFIX%/{folder}" {arguments}'
    return _in_each_shell(variants, for_bash, for_cmd, when)


def _has_modules(manifest: Manifest, output: Output) -> bool:
    is_main = output.name == manifest.package.name
    return is_main or any(module.output == output.name for module in manifest.modules)


def _op_test(
    manifest: Manifest, output: Output, builder: Output, variants: Sequence[Variant]
) -> list[Entry]:
    label = "{{ cuda_compiler_version }}"
    if len({variant.platform for variant in variants}) > 1:
        label += "/{{ target_platform }}"
    options = ""
    if manifest.outputs:
        options += f" --output {output.name}"
    if any(variant.follows_torch for variant in variants):
        options += f" --record {builder.name}"

    command = f"test {runtime_package.DATA_FILE} {label}"
    if not any(variant.jetson for variant in variants):
        return _runtime_command(manifest, variants, f"{command}{options}")
    return [
        *_runtime_command(manifest, variants, f"{command}{options}", negated(JETSON)),
        *_runtime_command(manifest, variants, f"{command}/jetson{options}", JETSON),
    ]


def for_output(
    manifest: Manifest, output: Output, builder: Output | None, variants: Sequence[Variant]
) -> Test:
    """`builder` is the output whose build makes this one's files. A metapackage has none."""
    commands: list[Entry] = []
    requires: list[Entry] = []
    files: list[Entry] = []
    uses_runtime = False

    has_python = builder is not None and builder.build.python
    if has_python:
        requires.append(Entry("pip"))

    if builder and _has_modules(manifest, output):
        uses_runtime = True
        commands += _op_test(manifest, output, builder, variants)
        files.append(Entry(runtime_package.DATA_FILE))
        if not has_python:
            requires.append(Entry(ANY_PYTHON))
        if any(variant.toolkit for variant in variants):
            requires += [Entry(name, CUDA) for name in runtime_use.UNPACKERS]

    if has_python and output.test.pip_check:
        programs = runtime_use.programs(output)
        if programs:
            uses_runtime = True
            commands += _runtime_command(manifest, variants, f"pip-check {' '.join(programs)}")
        else:
            commands.append(Entry("pip check"))

    if uses_runtime and manifest.build.runtime == "carried":
        files.append(Entry(f"{runtime_package.FOLDER}/"))
    elif uses_runtime:
        requires.append(Entry(runtime_package.REQUIREMENT))

    return Test(
        requires=unique([*requires, *output.test.requires]),
        imports=output.test.imports,
        commands=[*commands, *output.test.commands],
        files=unique([*files, *output.test.files]),
        source_files=output.test.source_files,
    )


def cuda_build_is_installed(package: str, variants: Sequence[Variant]) -> Test:
    """Passes if the solver chose a CUDA build of the package."""
    record = package + "-{{ version }}-cuda*.json"
    for_bash = f'ls "${{PREFIX}}"/conda-meta/{record}'
    for_cmd = f'dir "%PREFIX%\\conda-meta\\{record}"'
    return Test(commands=_in_each_shell(variants, for_bash, for_cmd))
