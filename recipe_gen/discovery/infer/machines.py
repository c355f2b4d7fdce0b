"""Compares the build on a machine with a GPU to the build with no GPU, and with no CUDA at all."""

from recipe_gen.discovery.infer import candidates
from recipe_gen.discovery.infer.analysis import CudaBuild, Machines, Run
from recipe_gen.discovery.results import Env, Extension
from recipe_gen.discovery.simulator import Scenario, Simulator
from recipe_gen.discovery.static import native


def _open_questions(simulator: Simulator, baseline: Run) -> list[str]:
    """The questions that no stand-in could answer, if the other answer builds something else."""
    questions = baseline.result.questions
    if not questions:
        return []
    flipped = simulator.run(Scenario(baseline.env, flips_answers=True))
    if flipped.error and simulator.default_answer:
        return []  # the script insists on its answer, so any working build has that one
    # A question to another package, as about the processor, changes flags that are forced anyway.
    asks_torch = any(" torch." in question for question in questions)
    is_same = candidates.same_build if asks_torch else candidates.same_sources
    return [] if is_same(flipped, baseline.result) else questions


def _cpu_extensions(simulator: Simulator, build: CudaBuild) -> list[Extension]:
    """Empty if the project cannot be built without CUDA."""
    if build.opt_in.by_switch:
        return []
    result = simulator.run(Scenario(build.switches.shared, has_gpu=False, has_cuda=False))
    if result.error or native.needs_cuda(simulator.root, *result.extensions):
        return []
    return result.extensions


def _gpu_switch(simulator: Simulator, build: CudaBuild) -> Env | None:
    """What makes a machine with no GPU build the same: {} if it already does, None if nothing."""
    env, with_gpu = build.baseline
    without_gpu = simulator.run(Scenario(env, has_gpu=False))
    if candidates.same_build(without_gpu, with_gpu):
        return {}
    opt_in_switches = {*build.opt_in.by_switch, build.opt_in.master_switch}
    for switch in candidates.switches(simulator.root, without_gpu, ["1", "cuda"]):
        if candidates.variable_name(switch) in opt_in_switches:
            continue
        if candidates.same_build(simulator.run(Scenario(env | switch, has_gpu=False)), with_gpu):
            return switch
    return None


def compare(simulator: Simulator, build: CudaBuild) -> Machines:
    if build.default.error:
        return Machines()
    open_questions = _open_questions(simulator, build.baseline)
    with_gpu = build.baseline.result
    needs_cuda = native.needs_cuda(simulator.root, *with_gpu.extensions)
    if not (needs_cuda or with_gpu.configure.downloads):  # it may use CUDA through one of those
        return Machines(open_questions=open_questions)
    cpu_extensions = _cpu_extensions(simulator, build)
    gpu_switch = _gpu_switch(simulator, build)
    return Machines(
        uses_cuda=True,
        cpu_extensions=cpu_extensions,
        gpu_switch=gpu_switch or {},
        needs_gpu_probes=gpu_switch is None,
        open_questions=open_questions,
    )
