"""Drawn programs print the same and have the same device code, built plain and built fast."""

import collections
import concurrent.futures
import os
import shutil

import pytest
from torch.utils.cpp_extension import include_paths

from benchmarks.builds import same
from drawn_programs import draw
from support import recipe_gen, run

ARCHS = [
    *("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"),
    "-static-global-template-stub=false",  # which `exec` adds
]
# The last two have __FILE__ in a header that lies in torch's folder, and in Python's.
FEW_SEEDS = [0, 1, 2, 3, 76, 122]
WARNING = "a warning that lean headers leave out"
CODE_AND_DATA = (".text.", ".nv.constant", ".nv.global.init")


def behaviour(program, project, name):
    """What the object prints once it is linked, and its device code."""
    linker = ["nvcc", *ARCHS, "-Xcompiler=-fopenmp"] if program.is_cuda else ["c++", "-fopenmp"]
    run(*linker, f"{name}.o", "-o", name, cwd=project)
    printed = run(project / name, encoding="latin-1").stdout
    return printed, same.kernels(project / name, CODE_AND_DATA) if program.is_cuda else None


def compare(program, folder):
    """Builds both ways. Returns what each build printed."""
    project = folder / "project"
    command = [*(["nvcc", *ARCHS] if program.is_cuda else ["c++"]), *program.compile]
    plain_output = run(*command, "-o", "plain.o", cwd=project, env=program.env).stdout
    env = {**program.env, "TMPDIR": str(folder), "SCCACHE_DIR": str(folder / "cache")}
    fast = ("exec", "--fast", "--no-audit", "--arch", "8.0 9.0", "--")
    fast_output = recipe_gen(*fast, *command, "-o", "fast.o", cwd=project, env=env).stdout
    printed, device_code = behaviour(program, project, "plain")
    assert printed.count("\n") >= 6
    assert not program.is_cuda or len(device_code) >= 4
    assert behaviour(program, project, "fast") == (printed, device_code), fast_output
    return plain_output, fast_output


def check(seed, folder):
    """Returns the path that the fast build took."""
    program = draw(seed, folder, include_paths())
    plain_output, fast_output = compare(program, folder)
    if program.assembler_input:  # the cache is warm now
        program.assembler_input.write_text('.asciz "second"\n')
        compare(program, folder)
    assert ("AS WRITTEN" not in fast_output) == program.can_be_fast, fast_output
    shutil.rmtree(folder)
    if not program.can_be_fast:
        return "as written"
    if WARNING in fast_output or WARNING not in plain_output:
        return "whole headers"
    return "lean on a retry" if "ON A RETRY" in fast_output else "lean"


@pytest.mark.parametrize(
    "seeds", [FEW_SEEDS, pytest.param(range(500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_fast_build_is_the_plain_build(seeds, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        draws = {seed: pool.submit(check, seed, tmp_path / str(seed)) for seed in seeds}
    failures = [f"seed {seed}: {d.exception()}" for seed, d in draws.items() if d.exception()]
    taken = collections.Counter(d.result() for d in draws.values() if not d.exception())
    print(dict(taken))
    assert not failures, f"{len(failures)} draws failed:\n" + "\n".join(failures[:20])
    assert taken["lean"] >= 0.7 * len(seeds)
