"""Resolves the packages of a recipe.

An output is one of three kinds: it has a build of its own, or it takes some files of the main
package's build, or it is a metapackage with no files.
"""

from collections.abc import Sequence

from recipe_gen.model import bundling, package_tests, plan, requirements, windows
from recipe_gen.model.conditions import CPU, CUDA, Condition, Entry, Term, all_of, any_of, negated
from recipe_gen.model.entries import Jinja
from recipe_gen.model.manifest import Build, Manifest, Output
from recipe_gen.model.plan import Requirements, Script
from recipe_gen.model.toolkits import short
from recipe_gen.model.variant import Variant
from recipe_gen.runtime.op_test.expectations import record_path


def _is_main(manifest: Manifest, output: Output) -> bool:
    return output.name == manifest.package.name


def _builder(manifest: Manifest, output: Output) -> Output | None:
    """The output whose build makes this one's files. A metapackage has none."""
    if _is_main(manifest, output) or output.build.install:
        return output
    if output.build.files:
        return manifest.every_output()[0]
    return None


def _builds_behind(manifest: Manifest, output: Output) -> list[Build]:
    """The build that makes an output's files, or for a metapackage those of what it pins."""
    builder = _builder(manifest, output)
    if builder:
        return [builder.build]
    pinned_names = {requirements.name_of(entry) for entry in output.requirements.run}
    pinned = [other for other in manifest.every_output() if other.name in pinned_names]
    builders = [_builder(manifest, other) for other in pinned]
    return [builder.build for builder in builders if builder]


def _script(manifest: Manifest, output: Output, name: str) -> Script:
    return Script(
        name=name,
        build=output.build,
        subdirectory=manifest.sources[0].subdirectory,
        prefix_variables=bundling.prefix_variables(manifest) if _is_main(manifest, output) else [],
        build_requirements=output.requirements.build,
        package=output.name,
    )


def _abi3_skip(manifest: Manifest) -> Condition:
    """An abi3 package is built for one Python: conda-forge's oldest, or the project's floor."""
    is_oldest: Condition = Term("is_python_min")
    if manifest.floors.python:
        floor = short(manifest.floors.python, "Python")
        is_oldest = any_of(is_oldest, Term("python", "==", floor))
    return all_of(requirements.IS_ABI3, negated(is_oldest))


def _files(manifest: Manifest, output: Output, variants: Sequence[Variant]) -> list[Entry]:
    """Its part of the shared build. The main package also takes the record of the arch list."""
    files = list(output.build.files)
    if files and _is_main(manifest, output) and any(variant.follows_torch for variant in variants):
        files.append(Entry(record_path(output.name), CUDA))
    return files


def _missing_libraries(
    output: Output, builder: Output | None, variants: Sequence[Variant]
) -> list[Entry]:
    """As patterns that match in any folder."""
    libraries = output.build.missing_libraries
    if builder:
        libraries = builder.build.missing_libraries + libraries
    return requirements.unique(
        Entry("*/" + entry.value.removeprefix("*/"), entry.when)
        for entry in windows.with_driver_dlls(libraries, variants)
    )


def _output(
    manifest: Manifest, output: Output, variants: Sequence[Variant], script_name: str
) -> plan.Output:
    builder = _builder(manifest, output)
    builds = _builds_behind(manifest, output)
    for_each_python = any(build.python for build in builds)

    needs = requirements.resolve(manifest, output, builder, variants)
    if for_each_python and not builder:
        # With Python in `host`, a metapackage comes once for each build of what it pins.
        python = [Entry("python")]
        needs = requirements.merged(
            Requirements(host=python, ignore_run_exports_from=python), needs
        )

    # The main package's `skip` is the whole recipe's.
    skip = [] if _is_main(manifest, output) else list(output.build.skip)
    if any(build.abi3 for build in builds):
        skip.append(_abi3_skip(manifest))

    has_script = builder is not None and not output.build.files
    return plan.Output(
        name=output.name,
        skip=skip,
        requirements=needs,
        test=package_tests.for_output(manifest, output, builder, variants),
        script=_script(manifest, output, script_name) if has_script else None,
        files=_files(manifest, output, variants),
        demote=output.build.demote,
        for_each_python=for_each_python,
        abi3=builder is not None and builder.build.abi3,
        entry_points=output.build.entry_points,
        missing_libraries=_missing_libraries(output, builder, variants),
    )


def _gpu_metapackage(manifest: Manifest, variants: Sequence[Variant]) -> plan.Output:
    """NAME-gpu, which asks for a CUDA build under any Python. It makes `matrix.one-job` work.

    conda-smithy starts a job for each value of the keys that every output uses. With this output,
    the Python is not among them.
    """
    name = manifest.package.name
    needs = Requirements(
        run=[Entry(Jinja(name + " {{ version }}"))],
        # In `run`, conda-build would take this for the exact build of another output, and stop.
        constraints=[Entry(Jinja(name + " * {{ variant }}_*"))],
    )
    test = package_tests.cuda_build_is_installed(name, variants)
    return plan.Output(f"{name}-gpu", skip=[CPU], requirements=needs, test=test)


def _needs_gpu_metapackage(manifest: Manifest, variants: Sequence[Variant]) -> bool:
    """Whether `matrix.one-job` is on, and no other output already has that effect."""
    if not manifest.matrix.one_job or not any(variant.toolkit for variant in variants):
        return False
    if any(output.name == f"{manifest.package.name}-gpu" for output in manifest.outputs):
        return False
    builds = [
        manifest.build,
        *(output.build for output in manifest.outputs if output.build.install),
    ]
    return all(build.python and not build.abi3 for build in builds)


def _shared_build(manifest: Manifest, main: plan.Output) -> plan.Output:
    needs = Requirements(build=main.requirements.build, host=main.requirements.host)
    script = _script(manifest, manifest.every_output()[0], "build")
    return main._replace(requirements=needs, script=script, files=[])


def resolve(
    manifest: Manifest, variants: Sequence[Variant], is_feedstock: bool
) -> tuple[plan.Output | None, list[plan.Output]]:
    """The build whose files the outputs divide, if they do, and the outputs."""
    adds_metapackage = is_feedstock and _needs_gpu_metapackage(manifest, variants)
    has_several = adds_metapackage or bool(manifest.outputs)
    outputs = []
    for output in manifest.every_output():
        script_name = f"build-{output.name}" if has_several else "build"
        outputs.append(_output(manifest, output, variants, script_name))
    if adds_metapackage:
        outputs.append(_gpu_metapackage(manifest, variants))

    if manifest.build.files:
        return _shared_build(manifest, outputs[0]), outputs
    return None, outputs
