"""The build scripts: each variant's environment, then the project's own build."""

import itertools
import shlex
from collections.abc import Iterable, Iterator

from recipe_gen.files.output import NOTICE
from recipe_gen.formats import cuda_license, jobs
from recipe_gen.formats.bash_text import escaped
from recipe_gen.formats.selectors import BASH
from recipe_gen.model import conditions, environment
from recipe_gen.model.conditions import NEVER, Entry
from recipe_gen.model.plan import Plan, Script
from recipe_gen.model.runtime_package import DATA_FILE, FOLDER, INSTALLED_FOLDER
from recipe_gen.model.variant import Variant


def _indented(lines: Iterable[str], width: int = 2) -> list[str]:
    """Not within a step of several lines, where that would break a here-document or a string."""
    return [" " * width + line if "\n" not in line else line for line in lines]


def _guarded(entries: Iterable[Entry]) -> Iterator[str]:
    """Those for Windows are left out, as bash could not even parse them."""
    here = (Entry(e.value, conditions.on_system(e.when, is_windows=False)) for e in entries)
    for when, group in itertools.groupby((e for e in here if e.when != NEVER), lambda e: e.when):
        lines = [entry.value.rstrip("\n") for entry in group]
        yield from (
            [f"if [[ {BASH(when)} ]]; then", *_indented(lines), "fi"] if BASH(when) else lines
        )


def _exports(variables: Iterable[tuple[str, Entry]]) -> list[str]:
    return list(_guarded(Entry(f'export {n}="{escaped(e.value)}"', e.when) for n, e in variables))


def _appended(name: str, flags: list[str]) -> list[str]:
    """Appended, because the compilers' activation has put flags there."""
    return [f'export {name}="${{{name}:-}} {escaped(" ".join(flags))}"'] if flags else []


def _stop(*message: str) -> list[str]:
    return [*(f'echo "{line}" >&2' for line in message), "exit 1"]


def _python(script: Script) -> str:
    """The one that runs recipe-gen-runtime."""
    return '"${PYTHON}"' if script.build.python else "python"


def _torchs_archs(plan: Plan, script: Script) -> list[str]:
    floor, samples = plan.manifest.floors.arch, plan.manifest.switches.arch_lists
    options = ["--floor", floor] if floor else []
    options += [word for pair in samples.items() for word in ("--like", *pair)]
    archs = '"${CF_TORCH_CUDA_ARCH_LIST:?is set by the CUDA builds of libtorch, from 2.10 on}"'
    return [
        f"archs={archs}",
        f'lists=$({_python(script)} -B "${{runtime}}" record-archs \\',
        f'  {script.package} "${{archs}}" {shlex.join(options)}'.rstrip() + ")",
        'eval "${lists}"',
    ]


def _branch(plan: Plan, script: Script, variant: Variant) -> list[str]:
    switches = plan.manifest.switches
    lines = _torchs_archs(plan, script) if variant.follows_torch else []
    lines += _exports(variant.env)
    if "compilers" in plan.manifest.forcing.parts:
        return lines  # the wrappers add the flags
    if variant.toolkit:
        # With an older nvcc, the build has to pass CUDAFLAGS.
        name = "NVCC_APPEND_FLAGS" if variant.toolkit.reads_append_flags else "CUDAFLAGS"
        lines += _appended(name, switches.nvcc_flags)
    return lines + _appended("CXXFLAGS", switches.cxx_flags)


def _case(plan: Plan, selector: str, branches: list[tuple[list[str], list[str]]]) -> list[str]:
    """Exports the variables of the variant that `selector` names. A branch: patterns, lines."""
    merged: dict[tuple[str, ...], list[str]] = {}
    for patterns, lines in branches:
        merged.setdefault(tuple(lines), []).extend(patterns)
    cases = [
        line
        for lines, patterns in merged.items()
        for line in (f"  {' | '.join(patterns)})", *_indented([*lines, ";;"], 4))
    ]
    shared = environment.shared(plan.manifest.switches)
    return [
        "# The variant decides what is built. Nothing here asks the machine about its GPU or CPU.",
        *_exports((name, Entry(value)) for name, value in shared.items()),
        f'case "{selector}" in',
        *cases,
        "esac",
        "",
    ]


def _releases(variant: Variant) -> list[str]:
    """Patterns for the values of cuda_compiler_version that a variant serves."""
    if not variant.toolkit:
        return [variant.key]
    (major, first), (end_major, end) = variant.span
    if end_major == major:
        return [f"{major}.{minor}" for minor in range(first, end)]
    if first == 0:
        return [f"{major}.*"]
    if first < 10:
        return [f"{major}.[{first}-9]", f"{major}.[1-9][0-9]"]
    tens, ones = divmod(first, 10)
    return [f"{major}.{tens}[{ones}-9]", f"{major}.[!0-{tens}][0-9]"]


def _choice(plan: Plan, script: Script) -> list[str]:
    variants, platforms = plan.variants.values(), plan.platforms
    selector, branches = "${cuda_compiler_version:-}", []
    selector += (
        "/${target_platform}" * bool(platforms[1:]) + "/${arm_variant_type:-}" * plan.has_jetson
    )
    # Jetson's first, as the others match any arm_variant_type.
    for label, variant in sorted(plan.variants.items(), key=lambda pair: not pair[1].jetson):
        ending = f"/{variant.platform}" * bool(platforms[1:])
        ending += "/tegra" if variant.jetson else "/*" * plan.has_jetson
        lines = [f"variant={label}"] * plan.is_forced + _branch(plan, script, variant)
        branches.append(([pattern + ending for pattern in _releases(variant)], lines))
    keys = ", ".join(dict.fromkeys(variant.key for variant in variants))
    otherwise = _stop(
        "This recipe has no variant for CUDA '${cuda_compiler_version:-}'.",
        f"It has {keys}, each with its later minor releases. Add to matrix.cuda in",
        "recipe-gen.toml, and run 'recipe-gen render'. A new major may need a newer recipe-gen.",
    )
    return _case(plan, selector, [*branches, (["*"], otherwise)])


def _guards(plan: Plan) -> Iterator[str]:
    yield f'target_platform="${{target_platform:-{plan.platforms[0]}}}"'
    is_other = " && ".join(f"${{target_platform}} != {name}" for name in plan.platforms)
    yield f"if [[ {is_other} ]]; then"
    yield from _indented(
        _stop(
            "This recipe has no variant for ${target_platform}.",
            "Add it to matrix.platform in recipe-gen.toml, and run 'recipe-gen render'.",
        )
    )
    yield "fi"
    if version := plan.only_version:
        yield f"if [[ ${{PKG_VERSION:-{version}}} != '{version}' ]]; then"
        yield from _indented(
            _stop(
                f"The source is that of {version}, and does not follow the version to "
                f"${{PKG_VERSION}}.",
                "Change both in recipe-gen.toml, and run 'recipe-gen render'.",
            )
        )
        yield "fi"
    yield ""


def _pip(script: Script) -> list[Entry]:
    folder = "." if script.subdirectory == "." else f'"./{escaped(script.subdirectory)}"'
    command = f'"${{PYTHON}}" -m pip install {folder} -vv --no-deps --no-build-isolation'
    if not (settings := script.build.config_settings):
        return [Entry(command)]
    added = (Entry(f'settings+=("--config-settings={escaped(e.value)}")', e.when) for e in settings)
    # bash 3, which macOS has, takes an empty array for an unset one.
    return [Entry("settings=()"), *added, Entry(command + ' ${settings[@]+"${settings[@]}"}')]


def _commands(script: Script) -> list[Entry]:
    build = script.build
    pointers = [Entry(f'export {name}="${{PREFIX}}"') for name in script.pointers]
    cmake = [
        Entry(f'export CMAKE_ARGS="${{CMAKE_ARGS:-}} {escaped(entry.value)}"', entry.when)
        for entry in build.cmake_args
    ]
    return [*pointers, *cmake, *build.before, *(build.install or _pip(script)), *build.after]


def _steps(plan: Plan, script: Script) -> list[str]:
    lines = list(_guarded(_commands(script)))
    if not plan.is_forced:
        return lines
    note = "# The project's own build would not follow these settings, so they are forced on it."
    launcher = (
        f'{_python(script)} -B "${{runtime}}" force "${{RECIPE_DIR}}/{DATA_FILE}" "${{variant}}"'
    )
    if len(lines) == 1 and not script.build.install:
        return [note, f"{launcher} \\", f"  {lines[0]}"]
    function = ["steps() {", *_indented(lines), "}", "export -f steps", "export target_platform"]
    return [*function, note, f"{launcher} bash -euo pipefail -c steps"]


_START = ["#!/usr/bin/env bash", f"# {NOTICE}", "set -euo pipefail", ""]


def _runtime_folder(plan: Plan) -> str:
    if plan.runtime.is_carried:
        return f'runtime="${{RECIPE_DIR}}/{FOLDER}"'
    return f'runtime="${{BUILD_PREFIX}}/{INSTALLED_FOLDER}"'


def _job_count(plan: Plan) -> list[str]:
    count = f'bash "${{runtime}}/max-jobs.sh" "${{CPU_COUNT:-1}}" {jobs.gib_per_job(plan)}'
    return [
        "# The builder counts the machine's cores, whatever a container or a job may use of them.",
        f"CPU_COUNT=$({count})",
        'export CPU_COUNT MAX_JOBS="${MAX_JOBS:-${CPU_COUNT}}"',
        'export CMAKE_BUILD_PARALLEL_LEVEL="${CMAKE_BUILD_PARALLEL_LEVEL:-${MAX_JOBS}}"',
        "",
    ]


def text(plan: Plan, script: Script) -> str:
    plan = plan.only(is_windows=False)
    lines = [
        *_START,
        *_guards(plan),
        _runtime_folder(plan),
        "",
        *_job_count(plan),
        *_choice(plan, script),
        *cuda_license.bash_lines(plan),
        *_steps(plan, script),
    ]
    return "\n".join(lines) + "\n"


def variant_keys(plan: Plan, script: Script) -> list[str]:
    """The keys of a variant file that a script's conditions read."""
    entries = [*_commands(script), *(entry for v in plan.variants.values() for _, entry in v.env)]
    terms = (term for entry in entries for term in conditions.terms(entry.when))
    keys = [t.subject for t in terms if t.operator and t.subject not in ("cuda", "python")]
    return sorted({*keys, *["arm_variant_type"] * plan.has_jetson})


def for_debian(plan: Plan) -> str:
    """`build-variant KEY PACKAGE` builds one variant, and installs it in that package's folder."""
    (script,) = plan.scripts
    folder = escaped(plan.manifest.sources[0].subdirectory)
    forced = f'python3 -B debian/{FOLDER} force debian/{DATA_FILE} "$1" ' if plan.is_forced else ""
    branches = [([key], _branch(plan, script, variant)) for key, variant in plan.variants.items()]
    otherwise = _stop(f"There is no variant '$1'. There are {', '.join(plan.variants)}.")
    values = (entry.value for variant in plan.variants.values() for _, entry in variant.env)
    expands = any(not isinstance(value, str) for value in values)
    lines = [
        *_START,
        *['PREFIX=/usr BUILD_PREFIX=/usr SRC_DIR="${PWD}"  # as conda has them'] * expands,
        *_case(plan, "$1", [*branches, (["*"], otherwise)]),
        'export PYBUILD_SYSTEM=pyproject PYBUILD_NAME="$2" PYBUILD_DESTDIR="debian/$2"',
        f'project=(--buildsystem=pybuild "--sourcedirectory={folder}")',
        "# No object of another variant may be taken for one of this.",
        f'rm -rf "./{folder}"/build/{{lib,temp,bdist}}.*',
        f'{forced}dh_auto_build "${{project[@]}}"',
        'dh_auto_install "${project[@]}"',
    ]
    return "\n".join(lines) + "\n"
