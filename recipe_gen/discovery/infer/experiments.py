"""Finds a project's switches by experiment.

The question is what must be set for a machine with no GPU to build what a machine with one would.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from recipe_gen.discovery.build_systems.trials import GPU, Stage, World
from recipe_gen.discovery.findings import Extension, Findings, Outcome, Settings, joined
from recipe_gen.discovery.infer import arch_lists, options, skipped
from recipe_gen.discovery.static import native, scan
from recipe_gen.model import toolkits
from recipe_gen.model.toolkits import release

# Variables that say where or how to build, not what.
_NOT_A_SWITCH = re.compile(
    r"PATH|HOME|DIR|ROOT|PREFIX|ARCH|FLAGS|JOBS|THREADS|VERSION|STRING|ROCM|HIP|DEBUG|^C(C|XX)$"
    r"|ARGS|^setup-args$"
)
_THE_SWITCH = re.compile(r"\w*(USE|WITH|ENABLE|BUILD|FORCE)_(CUDA|GPU)")
_FOLDER = re.compile(r"(?!CUDA)\w+_(DIR|PATH|ROOT|HOME)")
_OFF = ("0", "false", "off", "no")
Example = tuple[Settings, Outcome]  # a setting, and what is built with it


def _shape(outcome: Outcome, with_flags: bool = True) -> object:
    """What would be built, apart from the archs."""

    def flags(extension: Extension) -> list[str]:
        return [flag for flag in extension.flags if with_flags and not re.search("arch|code", flag)]

    return outcome.error, {e.name: (e.sources, flags(e)) for e in outcome.extensions}


def _candidates(stage: Stage, outcome: Outcome, guesses: Sequence[str]) -> list[Settings]:
    """Each variable that was read, with the values it is compared to, or else with the guesses."""
    compared, names = scan.compared_values(stage.root / "setup.py"), outcome.variables
    return [
        {name: value}
        for name in sorted(names, key=lambda name: ("FORCE" not in name, len(name), name))
        if not _NOT_A_SWITCH.search(name) and (options.is_for_cuda(name) or not outcome.calls)
        for value in compared.get(name) or guesses
        if value != names[name] and not (outcome.calls and value.lower() in _OFF)
    ]


def _has_kernels(extensions: Iterable[Extension]) -> bool:
    return any(extension.cuda_sources for extension in extensions)


def _cuda_floor(stage: Stage, env: Settings) -> str | None:
    older = [v for v in toolkits.releases() if release(v) <= release(stage.torch.cudas[0])]

    def works(index: int) -> bool:
        outcome = stage.run(World(env, GPU, cuda=older[index]))
        return _has_kernels(outcome.extensions) and not outcome.error

    if works(0):
        return None
    low, high = 0, len(older) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if works(middle) else (middle, high)
    return str(older[high])


def _master(widest: Example, every: set[str], found: Findings) -> str | None:
    (name,), outcome = widest
    has_all = {extension.name for extension in outcome.extensions} == every
    return name if has_all and len(found.optional.keys() - {name}) > 1 else None


def _opt_in(stage: Stage, found: Findings) -> Example | None:
    """For a project that builds no kernel by default: records the switches that add extensions.

    Gives the setting that adds the fewest kernels, and what it builds.
    """
    default, pairs = found.wanted, []
    for env in _candidates(stage, default, ["1"]):
        may_import_more = not default.calls and "BUILD" in min(env)
        outcome = stage.run(
            World(joined(found.shared, found.switches, env), GPU), learns=may_import_more
        )
        pairs.append((env, outcome))
        if default.calls and _has_kernels(outcome.extensions):
            break  # each of these is a configure
    refused = [env for env, outcome in pairs if outcome.error]
    failed = [p for p in pairs if p[1].error and _THE_SWITCH.fullmatch(min(p[0]))]
    pairs = sorted((p for p in pairs if not p[1].error), key=lambda pair: len(pair[1].extensions))
    with_kernels = [pair for pair in pairs if _has_kernels(pair[1].extensions)]
    if not with_kernels:
        if failed and not default.calls:  # its error says more than a build without CUDA
            found.switches |= failed[0][0]
            found.wanted = failed[0][1]
        return None
    setting, example = with_kernels[0]
    if all(_shape(outcome, False) == _shape(example, False) for _, outcome in with_kernels):
        found.switches |= setting  # the one way to ask for CUDA
        found.wanted, found.extensions = example, example.extensions
        return setting, example
    claimed = {e.name for e in default.extensions}
    pairs = [pair for pair in pairs if set(pair[0].values()) == {"1"}]
    for env, outcome in pairs:
        if added := [e for e in outcome.extensions if e.name not in claimed]:
            found.optional[next(iter(env))] = added
            claimed |= {e.name for e in added}
    if len(found.optional) > 1:
        found.master_switch = _master(pairs[-1], claimed, found)
    if found.optional and not default.calls:
        idle = [env for env, own in pairs if _shape(own) == _shape(default)]
        skipped.find(stage, found, idle, setting)
        found.idle_switches = skipped.unexplained(found, [*idle, *refused])
    return setting, example


def _avoid_downloads(stage: Stage, found: Findings, base: Settings) -> None:
    """Sets any variable with which a script builds as much, and fetches nothing."""
    before = found.wanted
    folders = [{name: str(stage.home)} for name in before.variables if _FOLDER.fullmatch(name)]
    for env in [*_candidates(stage, before, ["1"]), *folders]:
        outcome = stage.run(World(joined(found.switches, base, env), GPU, is_whole=True), True)
        is_as_much = before.error or _shape(outcome, False) == _shape(before, False)
        if (
            is_as_much
            and _has_kernels(outcome.extensions)
            and not (outcome.downloads or outcome.error)
        ):
            found.shared, found.wanted, found.extensions = env, outcome, outcome.extensions
            found.folders = list(env) if env in folders else []
            return


def _defines(outcome: Outcome) -> dict[str, None]:
    flags = (flag for extension in outcome.extensions for flag in extension.flags)
    return dict.fromkeys(flag for flag in flags if re.fullmatch(r"-[DU]\w+", flag))


def _questions(stage: Stage, world: World, outcome: Outcome) -> list[str]:
    """Those that no stand-in could answer, if the other answer builds something else."""
    if not outcome.questions:
        return []
    other = stage.run(dataclasses.replace(world, doubts=True))
    if other.error and stage.guess:
        return []
    # A question to another package, as about the processor, changes flags that are forced anyway.
    with_flags = any(" torch." in question for question in outcome.questions)
    return outcome.questions * (_shape(other, with_flags) != _shape(outcome, with_flags))


def _without_a_gpu(stage: Stage, found: Findings, base: Settings, wanted: Outcome) -> None:
    bare = stage.run(World(base))
    if _shape(bare) == _shape(wanted):
        return
    for env in _candidates(stage, bare, ["1", "cuda"]):
        is_opt_in = env.keys() & {*found.optional, found.master_switch}
        if not is_opt_in and _shape(stage.run(World(base | env))) == _shape(wanted):
            found.switches |= env
            return
    found.needs_gpu_answer = True


def _without_cuda(stage: Stage, found: Findings) -> list[Extension]:
    cpu = stage.run(World(found.shared, has_cuda=False))
    needs_cuda = any(native.needs_cuda(stage.root, extension) for extension in cpu.extensions)
    return [] if cpu.error or needs_cuda else cpu.extensions


def investigate(stage: Stage, first: Outcome) -> Findings:
    """`first` is a dry run on a machine with a GPU."""
    found = Findings(first, switches=scan.download_switches(stage.root / "setup.py"))
    base = arch_lists.find(stage, found) if not first.error else {}
    found.wanted = stage.run(World(found.switches | base, GPU, is_whole=True), learns=True)
    found.extensions = found.wanted.extensions
    if found.wanted.downloads and not found.wanted.calls:
        _avoid_downloads(stage, found, base)
    options.avoid_trouble(stage, found, base)
    if found.wanted.error:
        return found

    wanted, example = found.wanted, None
    if not _has_kernels(wanted.extensions):
        example = _opt_in(stage, found) or options.turn_on_cuda(stage, found, base)
        options.avoid_trouble(stage, found, base)
    if found.optional and example:
        base, wanted = base | example[0], example[1]
    else:
        wanted = found.wanted
    base = joined(found.shared, found.switches, base)
    found.questions = _questions(stage, World(base, GPU), wanted)
    needs_cuda = any(native.needs_cuda(stage.root, extension) for extension in wanted.extensions)
    if not (needs_cuda or wanted.said("downloads")):
        return found

    found.cpu_only = [] if found.optional else _without_cuda(stage, found)
    _without_a_gpu(stage, found, base, wanted)
    arch_lists.find_modules_for_each(stage, found)
    if not wanted.calls and _has_kernels(wanted.extensions):
        recent = stage.run(World(base | {"TORCH_CUDA_ARCH_LIST": "8.0;9.0"}, GPU))
        found.lost_defines = [flag for flag in _defines(recent) if flag not in _defines(wanted)]
        for extension in found.every_extension():
            extension.flags.extend(found.lost_defines)
        found.cuda_floor = _cuda_floor(stage, base)
    return found
