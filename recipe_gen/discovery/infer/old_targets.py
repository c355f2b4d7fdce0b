"""Finds what a setup.py leaves out for old archs, and the oldest CUDA that it builds with."""

import bisect
import re

from recipe_gen.discovery.infer.analysis import CudaBuild, OldTargets, Run
from recipe_gen.discovery.results import BuildResult, Env, unique
from recipe_gen.discovery.simulator import Scenario, Simulator
from recipe_gen.model import toolkits
from recipe_gen.model.toolkits import release


def _defines(result: BuildResult) -> list[str]:
    flags = (flag for extension in result.extensions for flag in extension.flags)
    return unique(flag for flag in flags if re.fullmatch(r"-[DU]\w+", flag))


def _dropped_defines(simulator: Simulator, baseline: Run) -> list[str]:
    """Those that it passes only if every arch in the list is recent."""
    recent = simulator.run(Scenario(baseline.env | {"TORCH_CUDA_ARCH_LIST": "8.0;9.0"}))
    kept = _defines(baseline.result)
    return [define for define in _defines(recent) if define not in kept]


def _cuda_floor(simulator: Simulator, env: Env) -> str | None:
    """None if it builds its kernels with every release."""

    def works(cuda: str) -> bool:
        result = simulator.run(Scenario(env, cuda=cuda))
        return result.compiles_cuda and not result.error

    known_to_work = release(simulator.torch.cudas[0])
    releases = [cuda for cuda in toolkits.releases() if release(cuda) <= known_to_work]
    if works(releases[0]):
        return None
    return releases[bisect.bisect_left(releases, True, lo=1, hi=len(releases) - 1, key=works)]


def find(simulator: Simulator, build: CudaBuild) -> OldTargets:
    baseline = build.baseline
    # CMake and meson use the real nvcc, whose version cannot be varied.
    if build.default.error or baseline.result.calls or not baseline.result.compiles_cuda:
        return OldTargets()
    return OldTargets(_dropped_defines(simulator, baseline), _cuda_floor(simulator, baseline.env))
