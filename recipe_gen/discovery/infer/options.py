"""Finds the options that CMake or meson needs, and a way to give them through the script."""

import re
from collections.abc import Iterator

from recipe_gen.discovery.build_systems.trials import FORCED_OPTIONS, GPU, Stage, World
from recipe_gen.discovery.findings import Findings, Outcome, Settings, joined
from recipe_gen.discovery.static import native

_MAX_TRIES = 5
# Those that name CUDA, but choose something within it, or turn it off.
_NOT_THE_SWITCH = re.compile(
    r"(?i)TEST|BENCH|EXAMPLE|DEBUG|VERBOSE|DISABLE|(^|_)NO_|OPTIONAL|HIP|ROCM|SYCL|FOUND|PATH|DIR|ROOT"
)
_AGAINST_DOWNLOADS = re.compile(r"(DISABLE|NO|SKIP)_\w*(CONAN|VCPKG|DOWNLOAD|FETCH)")
_FROM_THE_SYSTEM = re.compile(r"(?:SYSTEM|EXTERNAL|INSTALLED)_(\w+)")


def is_for_cuda(name: str) -> bool:
    return bool(re.search("(?i)CUDA|GPU|CUBLAS|NVCC", name)) and not _NOT_THE_SWITCH.search(name)


def _name(option: str) -> str:
    return re.split("[:=]", option[2:])[0]


def _rank(option: str) -> tuple[bool, bool, int]:
    """USE_CUDA comes before USE_CUDA_GRAPHS, and that before USE_GPU."""
    name = _name(option).upper()
    is_choice = option.upper().endswith("=CUDA")
    return not (name.endswith("CUDA") or is_choice), "CUDA" not in name, len(name)


def _ways(outcome: Outcome, option: str) -> Iterator[Settings]:
    lists = [
        name for name in outcome.variables if re.search("(?i)CMAKE.*(ARG|OPT|FLAG)|-args", name)
    ]
    yield from ({name: option} for name in sorted(lists, key=len))
    yield {_name(option): option.partition("=")[2]}
    yield from ({name: "1"} for name in outcome.variables if is_for_cuda(name))


def _setting(stage: Stage, base: Settings, outcome: Outcome, option: str) -> Settings:
    """The first way that adds the option, and takes none away."""
    before = stage.run(World(base, GPU, is_dry=True)).calls[0].options
    for way in _ways(outcome, option):
        calls = stage.run(World(joined(base, way), GPU, is_dry=True)).calls
        if calls and {option, *before} <= set(calls[0].options):
            return way
    return {FORCED_OPTIONS: option}


def turn_on_cuda(stage: Stage, found: Findings, base: Settings) -> tuple[Settings, Outcome] | None:
    def cuda_in(outcome: Outcome) -> tuple[bool, bool]:
        has_kernels = any(extension.cuda_sources for extension in outcome.extensions)
        return has_kernels, any(native.needs_cuda(stage.root, e) for e in outcome.extensions)

    default, base = found.wanted, joined(found.shared, found.switches, base)
    offered = default.said("options")
    candidates = [o for o in offered if is_for_cuda(_name(o)) or o.upper().endswith("=CUDA")]
    for option in sorted(candidates, key=_rank)[:_MAX_TRIES]:
        setting = _setting(stage, base, default, option)
        outcome = stage.run(World(joined(base, setting), GPU))
        if cuda_in(outcome) > cuda_in(default) or (outcome.error and not _rank(option)[0]):
            found.switches = joined(found.switches, setting)
            found.wanted, found.extensions = outcome, outcome.extensions
            return setting, outcome
    return None


def _trouble(outcome: Outcome) -> tuple[bool, int]:
    return bool(outcome.error), sum(len(outcome.said(k)) for k in ("downloads", "skipped", "unmet"))


def avoid_trouble(stage: Stage, found: Findings, base: Settings) -> None:
    """Turns on each option that spares a download, or takes a library as conda-forge has it."""
    for option in found.wanted.said("options"):
        name, before = _name(option), found.wanted
        own = _FROM_THE_SYSTEM.search(name)
        is_fetched = own and own[1].lower() in " ".join(before.said("downloads")).lower()
        is_for_library = "SHARED" in name and any(p.upper() in name for p in before.said("unmet"))
        is_worth_trying = _AGAINST_DOWNLOADS.search(name) or is_fetched or is_for_library
        if is_worth_trying and any(_trouble(before)):
            env = joined(found.shared, found.switches, base)
            setting = _setting(stage, env, before, option)
            outcome = stage.run(World(joined(env, setting), GPU))
            if _trouble(outcome) < _trouble(before):
                found.wanted, found.extensions = outcome, outcome.extensions
                if is_for_library:
                    found.switches = joined(found.switches, setting)
                else:
                    found.shared = joined(found.shared, setting)
