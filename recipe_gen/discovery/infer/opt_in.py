"""Finds the switch for each extension of a project that, like DeepSpeed, builds none by default."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from recipe_gen.discovery.infer import candidates
from recipe_gen.discovery.infer.analysis import CudaBuild, OptIn, Run
from recipe_gen.discovery.results import BuildResult, Env, Extension, merge_env, unique
from recipe_gen.discovery.simulation.protocol import OptionalDependency
from recipe_gen.discovery.simulator import Scenario, Simulator
from recipe_gen.discovery.static import scan

_MAX_DEPENDENCIES = 20
_MAX_VERSIONS = 6
_VERSION_LITERAL = re.compile(r"""(?<=["'])\d+\.\d+(?=["'])|\b\d+\.\d+\.\d+\b""")


def _names(extensions: Sequence[Extension]) -> set[str]:
    return {extension.name for extension in extensions}


def _by_switch(default: BuildResult, runs: Sequence[Run]) -> dict[str, list[Extension]]:
    """Each extension belongs to the first run that builds it."""
    by_switch = {}
    claimed = _names(default.extensions)
    for switch, result in runs:
        if added := [extension for extension in result.extensions if extension.name not in claimed]:
            by_switch[candidates.variable_name(switch)] = added
            claimed |= _names(added)
    return by_switch


def _master_switch(default: BuildResult, opt_in: OptIn, largest: Run) -> str | None:
    """The switch of the largest run, if that builds all that several other switches do."""
    name = candidates.variable_name(largest.env)
    builds_all = _names(largest.result.extensions) == _names(default.extensions + opt_in.extensions)
    return name if builds_all and len(opt_in.by_switch.keys() - {name}) > 1 else None


def _versions_to_try(
    dependency: OptionalDependency, scripts: Sequence[str]
) -> Iterator[OptionalDependency]:
    """First any version, and then each that the scripts which check its version spell out."""
    yield dependency
    if dependency.kind != "import":
        return
    texts = [scan.read(Path(script)) for script in scripts]
    checks = "".join(text for text in texts if f"{dependency.name}.__version__" in text)
    for version in unique(_VERSION_LITERAL.findall(checks))[:_MAX_VERSIONS]:
        yield dependency._replace(version=version)


def _add_skipped_extensions(
    simulator: Simulator, build: CudaBuild, opt_in: OptIn, idle_switches: Sequence[Env]
) -> OptIn:
    """Finds the extensions that a script skips in silence, for lack of a package or a header.

    `idle_switches` add nothing on a machine with just torch and CUDA.
    """
    assert opt_in.example
    base_env = merge_env(build.switches.env, opt_in.example.env)
    all_on = merge_env(*idle_switches)
    unaided = simulator.run(Scenario(merge_env(base_env, all_on)))
    known = _names(build.result.extensions + opt_in.extensions)

    def new_extensions(switches: Env, dependency: OptionalDependency) -> list[Extension]:
        result = simulator.run(Scenario(merge_env(base_env, switches), provided=(dependency,)))
        sources = {extension.name: extension.sources for extension in result.extensions}
        if any(sources.get(before.name) != before.sources for before in unaided.extensions):
            return []  # it changes the kernels that already worked, like another vendor's package
        return [extension for extension in result.extensions if extension.name not in known]

    helpful = []
    for dependency, scripts in list(unaided.failed_lookups.items())[:_MAX_DEPENDENCIES]:
        for versioned in _versions_to_try(dependency, scripts):
            if new_extensions(all_on, versioned):
                helpful.append(versioned)
                break

    by_switch = dict(opt_in.by_switch)
    dependencies = {}
    for switch, dependency in itertools.product(idle_switches, helpful):
        name = candidates.variable_name(switch)
        for extension in new_extensions(switch, dependency):
            by_switch[name] = [*by_switch.get(name, ()), extension]
            dependencies[extension.name] = dependency
            known.add(extension.name)
    return replace(opt_in, by_switch=by_switch, dependencies=dependencies)


def _common_prefix(names: Sequence[str]) -> str:
    """In whole words, like DS_BUILD_. A single name has none."""
    if len(names) < 2:
        return ""
    prefix = ""
    for words in zip(*(name.split("_")[:-1] for name in names), strict=False):
        if len(set(words)) > 1:
            break
        prefix += f"{words[0]}_"
    return prefix


def _unexplained_switches(opt_in: OptIn, tried: Sequence[Env]) -> list[str]:
    """Those that are named like the switches for extensions, and under which none was built."""
    prefix = _common_prefix(list(opt_in.by_switch))
    if not prefix:
        return []
    names = set(map(candidates.variable_name, tried)) - {*opt_in.by_switch, opt_in.master_switch}
    return sorted(name for name in names if name.startswith(prefix))


def find(simulator: Simulator, build: CudaBuild, runs: Sequence[Run], example: Run) -> OptIn:
    """`runs` has one for each candidate switch, and `example` is one that compiles kernels."""
    default = build.result
    working = [run for run in runs if not run.result.error and "1" in run.env.values()]
    working.sort(key=lambda run: len(run.result.extensions))
    by_switch = _by_switch(default, working)
    if not by_switch:
        return OptIn()
    opt_in = OptIn(by_switch, example=example)
    opt_in = replace(opt_in, master_switch=_master_switch(default, opt_in, working[-1]))
    if default.calls:
        return opt_in  # each further run would take a configure

    idle = [run.env for run in working if candidates.same_build(run.result, default)]
    refused = [run.env for run in runs if run.result.error]
    opt_in = _add_skipped_extensions(simulator, build, opt_in, idle)
    return replace(opt_in, idle_switches=_unexplained_switches(opt_in, idle + refused))
