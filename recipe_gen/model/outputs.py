"""The packages of a recipe: how each is built and tested."""

from collections.abc import Sequence

from recipe_gen.model import bundling, manifest, requirements, runtime_package, runtime_use, windows
from recipe_gen.model.conditions import (
    ALWAYS,
    CPU,
    CUDA,
    JETSON,
    NEVER,
    UNIX,
    WIN,
    Condition,
    Entry,
    Term,
    all_of,
    any_of,
    negated,
)
from recipe_gen.model.entries import Jinja
from recipe_gen.model.manifest import Manifest
from recipe_gen.model.plan import Output, Script, Test
from recipe_gen.model.requirements import IS_ABI3, unique
from recipe_gen.model.toolkits import short
from recipe_gen.model.variant import Variant
from recipe_gen.runtime.op_test.expectations import record_path


def _script(project: Manifest, output: manifest.Output, name: str) -> Script:
    pointers = bundling.pointers(project) if output.name == project.package.name else []
    subdirectory, tools = project.sources[0].subdirectory, output.requirements.build
    return Script(name, output.build, subdirectory, pointers, tools, output.name)


def _runtime_command(
    project: Manifest, variants: Sequence[Variant], arguments: str, when: Condition = ALWAYS
) -> list[Entry]:
    """A test command that runs recipe-gen-runtime. `arguments` may hold Jinja."""
    if project.build.runtime == "carried":
        return [Entry(Jinja(f"python -B {runtime_package.FOLDER} {arguments}"), when)]
    folder = runtime_package.INSTALLED_FOLDER
    for_bash = Jinja(f'python -B "${{PREFIX}}/{folder}" {arguments}')
    if not windows.is_among(variants):
        return [Entry(for_bash, when)]
    for_cmd = Jinja(f'python -B "%PREFIX%/{folder}" {arguments}')
    return [Entry(for_bash, all_of(when, UNIX)), Entry(for_cmd, all_of(when, WIN))]


def _op_test(
    project: Manifest,
    output: manifest.Output,
    built_as: manifest.Output,
    variants: Sequence[Variant],
) -> list[Entry]:
    is_main = output.name == project.package.name
    if not (is_main or any(module.output == output.name for module in project.modules)):
        return []
    label = "{{ cuda_compiler_version }}"
    if len({variant.platform for variant in variants}) > 1:
        label += "/{{ target_platform }}"
    options = f" --output {output.name}" if project.outputs else ""
    if any(variant.follows_torch for variant in variants):
        options += f" --record {built_as.name}"
    on_jetson = JETSON if any(variant.jetson for variant in variants) else NEVER
    test = f"test {runtime_package.DATA_FILE} {label}"
    return [
        *_runtime_command(project, variants, f"{test}{options}", negated(on_jetson)),
        *_runtime_command(project, variants, f"{test}/jetson{options}", on_jetson),
    ]


def _test(
    project: Manifest,
    output: manifest.Output,
    built_as: manifest.Output | None,
    variants: Sequence[Variant],
) -> Test:
    test, programs = output.test, runtime_use.programs(output)
    op_test = _op_test(project, output, built_as, variants) if built_as else []
    has_python = built_as is not None and built_as.build.python
    commands = list(op_test)
    needs: list[str | Entry] = []
    files = []
    if has_python:
        needs.append("pip")
    elif op_test:
        needs.append(requirements.ANY_PYTHON)
    if op_test:
        files.append(runtime_package.DATA_FILE)
        if any(variant.toolkit for variant in variants):
            needs += [Entry(name, CUDA) for name in runtime_use.UNPACKERS]

    uses_runtime = bool(op_test)
    if has_python and test.pip_check and programs:
        commands += _runtime_command(project, variants, f"pip-check {' '.join(programs)}")
        uses_runtime = True
    elif has_python and test.pip_check:
        commands.append(Entry("pip check"))
    if uses_runtime and project.build.runtime == "carried":
        files.append(f"{runtime_package.FOLDER}/")
    elif uses_runtime:
        needs.append(runtime_package.REQUIREMENT)
    return Test(
        requires=unique([*needs, *test.requires]),
        imports=test.imports,
        commands=[*unique(commands), *test.commands],
        files=unique([*files, *test.files]),
        source_files=test.source_files,
    )


def _other_pythons(project: Manifest) -> Condition:
    """An abi3 package is built for one Python: conda-forge's oldest, or the project's floor."""
    floor = project.floors.python
    at_floor = Term("python", "==", short(floor, "Python")) if floor else NEVER
    return all_of(IS_ABI3, negated(any_of(Term("is_python_min"), at_floor)))


def _built_as(project: Manifest, output: manifest.Output) -> manifest.Output | None:
    """The output whose build makes this one's files. A metapackage has none."""
    if output.name == project.package.name or output.build.install:
        return output
    return project.every_output()[0] if output.build.files else None


def _output(
    project: Manifest, output: manifest.Output, variants: Sequence[Variant], is_alone: bool
) -> Output:
    main, build = project.every_output()[0], output.build
    is_main = output.name == main.name
    built_as = _built_as(project, output)
    file = "build" if is_alone else f"build-{output.name}"
    abi3 = bool(built_as and built_as.build.abi3)
    files = list(build.files)
    if is_main and files and any(variant.follows_torch for variant in variants):
        files.append(Entry(record_path(main.name), CUDA))
    missing = [*(built_as.build.missing_libraries if built_as else ()), *build.missing_libraries]
    missing = windows.with_driver_files(missing, variants)
    needs = requirements.sections(project, output, built_as, variants)
    # A metapackage comes once for each build of what it pins.
    pinned = set(map(requirements.name_of, output.requirements.run))
    models = (
        [built_as]
        if built_as
        else [_built_as(project, o) for o in project.every_output() if o.name in pinned]
    )
    builds = [model.build for model in models if model]
    has_python = any(model.python for model in builds)
    if has_python and not built_as:
        needs["host"] = unique(["python", *needs["host"]])
        needs["ignore_run_exports_from"] = unique(["python", *needs["ignore_run_exports_from"]])
    once = any(model.abi3 for model in builds)
    return Output(
        name=output.name,
        skip=([] if is_main else build.skip) + [_other_pythons(project)] * once,
        demote=build.demote,
        requirements=needs,
        script=_script(project, output, file) if built_as and not build.files else None,
        files=files,
        for_each_python=has_python,
        abi3=abi3,
        entry_points=build.entry_points,
        missing_libraries=unique(Entry(f"*/{e.value.removeprefix('*/')}", e.when) for e in missing),
        test=_test(project, output, built_as, variants),
    )


def _gpu_package(project: Manifest, variants: Sequence[Variant]) -> Output:
    """It asks for a CUDA build, under any Python.

    conda-smithy starts a job for each value of the keys that every output uses. With this one, the
    Python is not among them.
    """
    name = project.package.name
    needs: dict[str, list[Entry]] = {section: [] for section in requirements.SECTIONS}
    needs["run"] = [Entry(Jinja(f"{name} {{{{ version }}}}"))]
    # In `run`, conda-build would take this for the exact build of another output, and stop.
    needs["constraints"] = [Entry(Jinja(f"{name} * {{{{ variant }}}}_*"))]
    record, on_windows = f"{name}-{{{{ version }}}}-cuda*.json", windows.is_among(variants)
    is_cuda_build = [
        Entry(Jinja(f'ls "${{PREFIX}}"/conda-meta/{record}'), UNIX if on_windows else ALWAYS),
        *[Entry(Jinja(f'dir "%PREFIX%\\conda-meta\\{record}"'), WIN)] * on_windows,
    ]
    test = Test(requires=[], imports=[], commands=is_cuda_build, files=[], source_files=[])
    return Output(f"{name}-gpu", [CPU], [], needs, None, [], False, False, [], [], test)


def resolve(
    project: Manifest, variants: Sequence[Variant], is_feedstock: bool
) -> tuple[Output | None, list[Output]]:
    """The build that outputs share, if they do, and the outputs."""
    given = project.every_output()
    is_split_by_python = all(
        o.build.python and not o.build.abi3 for o in given if o.build.install or o is given[0]
    )
    has_cuda = any(variant.toolkit for variant in variants)
    has_name = any(output.name == f"{given[0].name}-gpu" for output in given)
    is_one_job = (
        project.matrix.one_job and is_feedstock and has_cuda and is_split_by_python and not has_name
    )
    outputs = [_output(project, o, variants, not (project.outputs or is_one_job)) for o in given]
    outputs += [_gpu_package(project, variants)] * is_one_job
    if not project.build.files:
        return None, outputs
    needs = {section: outputs[0].requirements[section] for section in ("build", "host")}
    script = _script(project, given[0], "build")
    return outputs[0]._replace(requirements=needs, script=script, files=[]), outputs
