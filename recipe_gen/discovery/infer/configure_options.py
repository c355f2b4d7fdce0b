"""Finds the options that CMake or meson needs, and a way to pass them through the build script."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from recipe_gen.discovery.infer import candidates
from recipe_gen.discovery.infer.analysis import CudaBuild, Run
from recipe_gen.discovery.results import BuildResult, Env, merge_env
from recipe_gen.discovery.simulator import FORCED_OPTIONS, Scenario, Simulator
from recipe_gen.discovery.static import native

_MAX_CUDA_OPTIONS = 5
_VARIABLE_FOR_OPTIONS = re.compile(r"(?i)CMAKE.*(ARG|OPT|FLAG)|-args")
_TURNS_OFF_DOWNLOADS = re.compile(r"(DISABLE|NO|SKIP)_\w*(CONAN|VCPKG|DOWNLOAD|FETCH)")
_USES_INSTALLED_PACKAGE = re.compile(r"(?:SYSTEM|EXTERNAL|INSTALLED)_(\w+)")


def _option_name(option: str) -> str:
    """NAME, from -DNAME=VALUE or -DNAME:TYPE=VALUE."""
    return re.split("[:=]", option.removeprefix("-D"))[0]


def _ways_to_pass(option: str, result: BuildResult) -> Iterator[Env]:
    for name in sorted(filter(_VARIABLE_FOR_OPTIONS.search, result.variables), key=len):
        yield {name: option}
    yield {_option_name(option): option.partition("=")[2]}
    for name in filter(candidates.may_turn_on_cuda, result.variables):
        yield {name: "1"}


def _switch_for(simulator: Simulator, build: CudaBuild, option: str) -> Env:
    """The first way to pass the option that takes none of the script's own options away."""
    before = simulator.run(Scenario(build.env, dry_run=True)).calls[0].options
    for switch in _ways_to_pass(option, build.result):
        calls = simulator.run(Scenario(merge_env(build.env, switch), dry_run=True)).calls
        if calls and {option, *before} <= set(calls[0].options):
            return switch
    return {FORCED_OPTIONS: option}


def _try_option(simulator: Simulator, build: CudaBuild, option: str) -> Run:
    switch = _switch_for(simulator, build, option)
    return Run(switch, simulator.run(Scenario(merge_env(build.env, switch))))


def _selects_cuda(option: str) -> bool:
    return option.upper().endswith("=CUDA")


def _is_obvious_cuda_option(option: str) -> bool:
    return _option_name(option).upper().endswith("CUDA") or _selects_cuda(option)


def _likeliest_first(option: str) -> tuple[bool, bool, int]:
    """A sort key. USE_CUDA comes before USE_CUDA_GRAPHS, and that before USE_GPU."""
    name = _option_name(option).upper()
    return not _is_obvious_cuda_option(option), "CUDA" not in name, len(name)


def _cuda_use(root: Path, result: BuildResult) -> int:
    """2 if it compiles kernels, 1 if it only uses the toolkit, and else 0."""
    if result.compiles_cuda:
        return 2
    return 1 if native.needs_cuda(root, *result.extensions) else 0


def turn_on_cuda(simulator: Simulator, build: CudaBuild) -> CudaBuild:
    options = [
        option
        for option in build.result.configure.options
        if candidates.may_turn_on_cuda(_option_name(option)) or _selects_cuda(option)
    ]
    for option in sorted(options, key=_likeliest_first)[:_MAX_CUDA_OPTIONS]:
        switch, result = _try_option(simulator, build, option)
        adds_cuda = _cuda_use(simulator.root, result) > _cuda_use(simulator.root, build.result)
        # The error of an obvious option says more than a build without CUDA.
        if adds_cuda or (result.error and _is_obvious_cuda_option(option)):
            return replace(build, result=result, switches=build.switches.plus_cuda(switch))
    return build


def _problems(result: BuildResult) -> tuple[bool, int]:
    """Less is better: whether it failed, and how many lesser problems it had."""
    configure = result.configure
    lesser = [*configure.downloads, *configure.skipped_commands, *configure.missing_cuda_libraries]
    return bool(result.error), len(lesser)


def _may_avoid_download(name: str, result: BuildResult) -> bool:
    if _TURNS_OFF_DOWNLOADS.search(name):
        return True
    package = _USES_INSTALLED_PACKAGE.search(name)
    return bool(package and package[1].lower() in " ".join(result.configure.downloads).lower())


def _may_find_cuda_library(name: str, result: BuildResult) -> bool:
    """conda-forge has only the shared form of some libraries."""
    missing = result.configure.missing_cuda_libraries
    return "SHARED" in name and any(library.upper() in name for library in missing)


def avoid_problems(simulator: Simulator, build: CudaBuild) -> CudaBuild:
    """Turns on each option that spares a download, or finds a library that was missing."""
    for option in build.result.configure.options:
        if not any(_problems(build.result)):
            break
        name = _option_name(option)
        is_for_cuda = _may_find_cuda_library(name, build.result)
        if not (is_for_cuda or _may_avoid_download(name, build.result)):
            continue
        switch, result = _try_option(simulator, build, option)
        if _problems(result) < _problems(build.result):
            add_switch = build.switches.plus_cuda if is_for_cuda else build.switches.plus_shared
            build = replace(build, result=result, switches=add_switch(switch))
    return build
