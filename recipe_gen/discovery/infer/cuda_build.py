"""Finds the switches with which a machine that has a GPU compiles the kernels, and fetches nothing.

It tries each variable that the build reads, and compares what would be built.
"""

import re
from dataclasses import replace

from recipe_gen.discovery.infer import candidates, configure_options, opt_in
from recipe_gen.discovery.infer.analysis import CudaBuild, Run, Switches
from recipe_gen.discovery.results import Env, merge_env
from recipe_gen.discovery.simulator import Scenario, Simulator

_OBVIOUS_CUDA_SWITCH = re.compile(r"\w*(USE|WITH|ENABLE|BUILD|FORCE)_(CUDA|GPU)")
_FOLDER_VARIABLE = re.compile(r"(?!CUDA)\w+_(DIR|PATH|ROOT|HOME)")


def _avoid_script_downloads(simulator: Simulator, build: CudaBuild) -> CudaBuild:
    """Sets the first variable with which setup.py builds as much, and fetches nothing."""
    before = build.result
    folder_names = filter(_FOLDER_VARIABLE.fullmatch, before.variables)
    folders = [{name: str(simulator.toolkit_folder)} for name in folder_names]
    for switch in candidates.switches(simulator.root, before, ["1"]) + folders:
        scenario = Scenario(merge_env(build.env, switch), builds_wheel=True)
        result = simulator.run(scenario, adapt=True)
        if result.error or result.downloads or not result.compiles_cuda:
            continue
        if before.error or candidates.same_sources(result, before):
            folder_variables = tuple(switch) if switch in folders else ()
            switches = Switches(build.switches.cuda, switch, folder_variables)
            return replace(build, result=result, switches=switches)
    return build


def _try_each_variable(simulator: Simulator, build: CudaBuild) -> list[Run]:
    needs_configure = bool(build.result.calls)
    runs = []
    for switch in candidates.switches(simulator.root, build.result, ["1"]):
        may_import_more = not needs_configure and "BUILD" in candidates.variable_name(switch)
        scenario = Scenario(merge_env(build.switches.env, switch))
        result = simulator.run(scenario, adapt=may_import_more)
        runs.append(Run(switch, result))
        if needs_configure and result.compiles_cuda:
            break  # each further try would be slow
    return runs


def _with_switch(build: CudaBuild, run: Run) -> CudaBuild:
    return replace(build, result=run.result, switches=build.switches.plus_cuda(run.env))


def _turn_on_cuda(simulator: Simulator, build: CudaBuild) -> CudaBuild:
    """For a project that compiles no kernel by default."""
    runs = _try_each_variable(simulator, build)
    with_kernels = [run for run in runs if run.result.compiles_cuda and not run.result.error]
    if with_kernels:
        smallest = min(with_kernels, key=lambda run: len(run.result.extensions))
        if all(candidates.same_sources(run.result, smallest.result) for run in with_kernels):
            return _with_switch(build, smallest)  # they are all ways to ask for the same build
        return replace(build, opt_in=opt_in.find(simulator, build, runs, smallest))
    if build.result.calls:
        return configure_options.turn_on_cuda(simulator, build)
    for run in runs:
        if run.result.error and _OBVIOUS_CUDA_SWITCH.fullmatch(candidates.variable_name(run.env)):
            return _with_switch(build, run)  # its error says more than a build without CUDA
    return build


def find(simulator: Simulator, switches: Env, arch_env: Env) -> CudaBuild:
    result = simulator.run(Scenario(switches | arch_env, builds_wheel=True), adapt=True)
    build = CudaBuild(result, default=result, switches=Switches(switches), arch_env=arch_env)
    if result.downloads and not result.calls:
        build = _avoid_script_downloads(simulator, build)
    build = configure_options.avoid_problems(simulator, build)
    build = replace(build, default=build.result)
    if build.result.error or build.result.compiles_cuda:
        return build
    return configure_options.avoid_problems(simulator, _turn_on_cuda(simulator, build))
