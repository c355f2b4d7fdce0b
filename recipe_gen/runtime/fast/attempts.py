"""Compiles a file lean, or else with its whole headers, or else as it was written."""

from __future__ import annotations

import itertools
import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence

from ..cmdline import calls
from ..cmdline.calls import Option
from ..toolchain.context import note, settings
from . import cost, jobs, plans, steps
from .safe_flags import NotKnownSafe

_ABOUT_HALF = re.compile(rb"__half|__nv_bfloat16")
_LACKS = re.compile(
    r"rror.*(?:incomplete|undefined|not (?:been )?declared|has no |not a member|not name|left out)"
)
_QUOTED = re.compile(r"(?<!did you mean )[\"'\u2018](\w[^\"'\u2019]*)[\"'\u2019]")
_MAX_REPAIRS = 2
_PROBES = re.compile(r"CMakeTmp|CMakeScratch|CompilerId|meson-private|conftest")


def _is_half_fault(call: Sequence[Option], errors: bytes) -> bool:
    """Whether torch's -D__CUDA_NO_HALF* seem to break the file. It is then tried as written."""
    is_guarded = any(name.startswith("__CUDA_NO_HALF") for name in calls.values(call, "-D"))
    return is_guarded and bool(_ABOUT_HALF.search(errors)) and not _missing(errors)


def _missing(errors: bytes) -> set[str]:
    """The names that a compiler says it lacks."""
    lines = [line for line in os.fsdecode(errors).splitlines() if _LACKS.search(line)]
    quoted = (text for line in lines[:50] for text in _QUOTED.findall(line.partition("rror")[2]))
    return {word for text in quoted for word in re.findall(r"[A-Za-z_]\w*", text)}


def _stepwise(
    command: Sequence[str],
    call: list[Option],
    is_nvcc: bool,
    env: Mapping[str, str],
    record: cost.File,
) -> jobs.Done[bytes] | None:
    wanted: set[str] | None = set()  # names to keep besides what is reached. None keeps all.
    cause = ""
    for attempt in itertools.count():
        with tempfile.TemporaryDirectory(prefix="steps-") as scratch:
            if not (plan := plans.plan(command, call, is_nvcc, env, scratch)):
                break
            run = steps.Run(plan, scratch, wanted, record.seconds)
            if not (failure := run.failure(call)):
                record.add(run.texts, run.is_shared)
                if wanted is None:
                    note(f"NOT LEAN: {plan.source} needs its whole headers ({cause})")
                elif wanted:
                    note(f"LEAN ON A RETRY: {plan.source} ({cause})")
                return jobs.Done([], 0, b"", b"".join(dict.fromkeys(run.said)))
        if jobs.was_killed(failure):
            return failure
        if _is_half_fault(call, failure.stderr):
            break
        if wanted is None or not any(text.size < text.whole_size for text in run.texts):
            break
        cause = re.findall(r"rror:? (.*)|$", os.fsdecode(failure.stderr))[0][:120]
        more = _missing(failure.stderr) - wanted
        wanted = wanted | more if more and attempt < _MAX_REPAIRS else None
    return None


def compiled(
    command: Sequence[str],
    call: list[Option],
    is_nvcc: bool,
    env: Mapping[str, str],
    as_written: Callable[[], jobs.Done[bytes]],
) -> jobs.Done[bytes]:
    source = calls.sources(call)[0]
    if _PROBES.search(os.path.abspath(source)):
        return as_written()
    record = cost.File(source)
    # No nvcc before 12 has been at hand, to prove that its steps give the same kernels.
    is_proven = not is_nvcc or int((settings()["cuda"] or "0").partition(".")[0]) >= 12
    try:
        done = _stepwise(command, call, is_nvcc, env, record) if is_proven else None
    except NotKnownSafe as reason:
        note(f"AS WRITTEN: {source} ({reason})")
        done = None
    done = done or jobs.run(as_written, record.seconds)
    record.save(is_done=not done.returncode)
    return done
