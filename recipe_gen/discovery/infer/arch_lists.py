"""How a project chooses its archs."""

import re

from recipe_gen.discovery.build_systems.trials import ARCHS, GPU, Stage, World
from recipe_gen.discovery.findings import Extension, Findings, Outcome, Settings, joined
from recipe_gen.model import targets, toolkits
from recipe_gen.runtime.archs import Arch, ArchList

_ASKED = {Arch.named(arch) for arch in ARCHS}
_VARIABLE = re.compile(
    r"(?!TORCH_CUDA_ARCH_LIST|.*(ROCM|HIP|AMD|GFX|ARCHFLAGS|NATIVE))"
    r".*(ARCH|_CC$|_SMS?$|COMPUTE|CAPABILIT)"
)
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
_OLDEST_DEFAULT = Arch(6, 0)


def _codes(flags: list[str]) -> set[str]:
    return set(re.findall(r"(?:sm|compute)_(\d+[af]?\b\.?)", " ".join(flags)))


def is_own(extension: Extension) -> bool:
    """Whether its flags name archs, and not just the ones that were asked for."""
    return _codes(extension.flags) not in (set(), {arch.code for arch in _ASKED})


def own(extension: Extension, found: Findings) -> set[Arch]:
    """Without the "1." of a script that misread 10.0, and without our own answer to a probe."""
    archs = {
        Arch.named(code) for code in _codes(extension.flags) if re.fullmatch(r"\d{2,3}[af]?", code)
    }
    is_probed = found.wanted.asked_arch and {arch.plain for arch in archs} == {Arch(*GPU)}
    return archs if is_own(extension) and not is_probed else set()


def floor(found: Findings) -> Arch | None:
    """The oldest arch in the project's own flags, if each extension with kernels has some."""
    lists = [own(e, found) for e in found.every_extension() if e.cuda_sources]
    oldest = min(map(min, lists)).plain if lists and all(lists) else found.arch_floor
    return oldest if oldest and oldest > _OLDEST_DEFAULT else None


def of_module(extension: Extension, found: Findings) -> str | None:
    """The manifest's `archs`, if the module has fewer than the package."""
    if not (archs := sorted(own(extension, found))):
        return None
    is_last = archs[-1].suffix == "a" and archs[-1].plain not in archs  # no later GPU runs that
    # While another module takes the whole list, this one stops short of its end.
    others_follow = any(e.cuda_sources and not is_own(e) for e in found.extensions)
    is_last = is_last or (others_follow and archs[-1] < max(_ASKED))
    if extension.name in found.conditions or (is_last and not found.arch_lists):
        return " ".join(map(str, archs))
    return f">={archs[0].plain}" if archs[0].plain > (floor(found) or _OLDEST_DEFAULT) else None


def _settings(found: Findings, archs: list[Arch]) -> Settings:
    spelt = ArchList(tuple(archs), ()).variables(found.arch_lists)
    return {name: spelt[name] for name in found.arch_lists}


def _follows(outcome: Outcome) -> bool:
    """Whether it builds for the archs of the samples."""
    codes = _codes([flag for extension in outcome.extensions for flag in extension.flags])
    for option in (option for call in outcome.calls for option in call.options):
        name, _, value = option.partition("=")
        if _VARIABLE.match(name[2:]) and not re.search(r"\d[ ,]", value):
            codes |= set(re.findall(r"\d+", value.replace(".", "")))
    return not outcome.error and {code.rstrip("af") for code in codes} == {"80", "90"}


def find(stage: Stage, found: Findings) -> Settings:
    """Records the project's own variables for archs. Gives their values for the trials."""
    unset = []
    for name, default in found.wanted.variables.items():
        if (
            "ARCH" in name
            and _VARIABLE.match(name)
            and re.match(r"(sm_)?\d+\.?\d[ ,;]+\w", default or "")
        ):
            found.arch_lists[name] = str(default)
        elif _VARIABLE.match(name):
            worlds = ((s, World(found.switches | {name: s}, is_dry=True)) for s in _SAMPLES)
            if sample := next((s for s, world in worlds if _follows(stage.run(world))), None):
                found.arch_lists[name] = sample
                unset.append(name)
    archs = sorted(_ASKED)
    while unset:  # it may refuse the oldest
        env = {name: value for name, value in _settings(found, archs).items() if name in unset}
        if archs[0] >= Arch(8, 0) or not stage.run(World(found.switches | env, is_dry=True)).error:
            found.arch_floor = archs[0]
            return env
        archs.pop(0)
    return {}


def find_modules_for_each(stage: Stage, found: Findings) -> None:
    """Some projects build a module for each arch, so their variants have different ones."""
    if not found.arch_lists or found.wanted.calls or found.optional:
        return
    by_cuda = {}
    for cuda in stage.torch.cudas:
        torch = toolkits.torch(stage.torch.version)
        limits = targets.Limits(toolkits.toolkit(cuda), "linux-64", torch, found.arch_floor)
        env = joined(found.switches, _settings(found, list(targets.choose(limits, None).native)))
        by_cuda[cuda] = {e.name: e for e in stage.run(World(env, GPU)).extensions}
    every = {name: e for extensions in by_cuda.values() for name, e in extensions.items()}
    for name, extension in every.items():
        if len(codes := _codes(extension.flags)) == 1 and min(codes).rstrip("af") in name:
            majors = [cuda.partition(".")[0] for cuda in by_cuda if name in by_cuda[cuda]]
            found.conditions[name] = "" if len(majors) == len(by_cuda) else f"cuda == {majors[0]}"
    if found.conditions:
        found.extensions = list(every.values())
