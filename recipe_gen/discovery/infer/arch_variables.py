"""Finds the variables through which a project takes its arch list, and what it builds for each."""

import re
from collections.abc import Sequence

from recipe_gen.discovery.infer.analysis import ArchVariables, CudaBuild, Machines, PerArchModules
from recipe_gen.discovery.results import BuildResult, Env, Extension, arch_codes, merge_env
from recipe_gen.discovery.simulator import REQUESTED_ARCHS, Scenario, Simulator
from recipe_gen.model import targets, toolkits
from recipe_gen.runtime.archs import Arch, ArchList

_ARCH_VARIABLE = re.compile(
    r"(?!TORCH_CUDA_ARCH_LIST|.*(ROCM|HIP|AMD|GFX|ARCHFLAGS|NATIVE))"
    r".*(ARCH|_CC$|_SMS?$|COMPUTE|CAPABILIT)"
)
_LIST_OF_ARCHS = re.compile(r"(sm_)?\d+\.?\d[ ,;]+\w")
# The same two archs, in each spelling that a variable may take.
_SAMPLE_CODES = {"80", "90"}
_SAMPLES = (
    "80;90",
    "8.0;9.0",
    "80,90",
    "8.0,9.0",
    "80 90",
    "8.0 9.0",
    "sm_80;sm_90",
    "sm_80,sm_90",
)
_HIGHEST_FLOOR = Arch(8, 0)  # the samples have shown that this one works


def _values(samples: Env, archs: Sequence[Arch]) -> Env:
    """An arch list, spelt for each variable as its sample is."""
    values = ArchList(tuple(archs), ptx=()).variables(samples)
    return {name: values[name] for name in samples}


def _dry_run(simulator: Simulator, env: Env) -> BuildResult:
    return simulator.run(Scenario(env, has_gpu=False, dry_run=True))


def _builds_sample_archs(result: BuildResult) -> bool:
    codes = arch_codes(flag for extension in result.extensions for flag in extension.flags)
    for call in result.calls:
        for option in call.options:
            name, _, value = option.removeprefix("-D").partition("=")
            is_cmake_list = not re.search(r"\d[ ,]", value)
            if _ARCH_VARIABLE.match(name) and is_cmake_list:
                codes.update(re.findall(r"\d+", value.replace(".", "")))
    return not result.error and {code.rstrip("af") for code in codes} == _SAMPLE_CODES


def _working_sample(simulator: Simulator, switches: Env, name: str) -> str | None:
    for sample in _SAMPLES:
        if _builds_sample_archs(_dry_run(simulator, switches | {name: sample})):
            return sample
    return None


def _accepted_archs(simulator: Simulator, switches: Env, samples: Env) -> list[Arch]:
    """The requested archs, less the oldest ones if the script refuses those."""
    archs = list(REQUESTED_ARCHS.native)
    while archs[0] < _HIGHEST_FLOOR:
        if not _dry_run(simulator, switches | _values(samples, archs)).error:
            break
        del archs[0]
    return archs


def find(simulator: Simulator, dry_run: BuildResult, switches: Env) -> ArchVariables:
    if dry_run.error:
        return ArchVariables()
    samples, without_default = {}, {}
    for name, default in dry_run.variables.items():
        if not _ARCH_VARIABLE.match(name):
            continue
        if "ARCH" in name and default and _LIST_OF_ARCHS.match(default):
            samples[name] = default
        elif sample := _working_sample(simulator, switches, name):
            samples[name] = without_default[name] = sample
    if not without_default:
        return ArchVariables(samples)
    archs = _accepted_archs(simulator, switches, without_default)
    return ArchVariables(samples, _values(without_default, archs), floor=archs[0])


def _is_named_after_its_arch(extension: Extension) -> bool:
    codes = arch_codes(extension.flags)
    return len(codes) == 1 and codes.pop().rstrip("af") in extension.name


def per_arch_modules(
    simulator: Simulator, variables: ArchVariables, build: CudaBuild, machines: Machines
) -> PerArchModules:
    """Each CUDA version has other archs, so such a project has other modules with each."""
    if not (variables.samples and machines.uses_cuda) or build.result.calls or build.opt_in.example:
        return PerArchModules()
    switches = build.switches.plus_cuda(machines.gpu_switch).cuda
    torch = toolkits.torch(simulator.torch.version)
    extensions: dict[str, Extension] = {}
    cudas_with: dict[str, list[str]] = {}  # by the extension's name
    for cuda in simulator.torch.cudas:
        limits = targets.Limits(toolkits.toolkit(cuda), "linux-64", torch, variables.floor)
        arch_env = _values(variables.samples, targets.choose(limits).native)
        for extension in simulator.run(Scenario(merge_env(switches, arch_env))).extensions:
            extensions[extension.name] = extension
            cudas_with.setdefault(extension.name, []).append(cuda)

    conditions = {}
    for extension in filter(_is_named_after_its_arch, extensions.values()):
        cudas = cudas_with[extension.name]
        major, _ = toolkits.release(cudas[0])
        is_always_built = len(cudas) == len(simulator.torch.cudas)
        conditions[extension.name] = "" if is_always_built else f"cuda == {major}"
    if not conditions:
        return PerArchModules()
    return PerArchModules(list(extensions.values()), conditions)
