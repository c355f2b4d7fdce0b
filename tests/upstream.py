"""Packages other people's CUDA extensions, unpatched and with no GPU, and prints a table.

    tests/environments/enter newest python tests/upstream.py [NAME...]

The sources come from the package index. It takes about two hours on two cores, and 25 GB.
"""

import json
import os
import re
import sys
import tarfile
import tempfile
from pathlib import Path

from support import ROOT, edit, recipe_gen, render, run, run_in

CUDA = {"CONDA_OVERRIDE_CUDA": "12.9", "PYTHONPATH": str(ROOT)}
LOAD = """
import importlib.util, pathlib, sys, torch
path = pathlib.Path(sys.argv[1])
spec = importlib.util.spec_from_file_location(path.name.partition(".")[0], path)
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
print(*dir(module))
"""


def since(start):
    _, _, user, system, wall = (now - then for now, then in zip(os.times(), start, strict=True))
    return f"{wall / 60:.1f} ({(user + system) / 60:.1f})"


def archs_in(folder):
    listed = (run("cuobjdump", "-lelf", path, check=False).stdout for path in folder.rglob("*.so"))
    return " ".join(sorted(set(re.findall(r"\.(sm_\w+)\.cubin", "".join(listed)))))


def build(folder, source, arch):
    recipe_gen("init", source, "-o", folder)
    render(folder, "--cuda", "12.9", "--arch", arch, "--format", "v1")
    start = os.times()
    command = ["rattler-build", "build", "-r", "recipe", "-m", "conda_build_config.yaml"]
    command += ["-c", "conda-forge", "--log-style", "plain", "--wrap-log-lines", "false"]
    log = run_in("tools", *command, cwd=folder, env=CUDA).stdout
    spent = since(start)
    (package,) = (folder / "output/linux-64").glob("*.conda")
    run_in("tools", "cph", "extract", package, "--dest", folder / "files")
    found = archs_in(folder / "files")
    assert found == " ".join(f"sm_{a.replace('.', '')}" for a in arch.split(";")), found
    return [0, spent, re.search(r"(\d+ of \d+) modules are sound", log)[1], found]


def provide(folder, conda_name, pypi_name):
    """Puts a pure wheel into `build`'s channel, for mirrors that have only part of conda-forge."""
    run("unearth", "-d", folder, pypi_name)
    (wheel,) = folder.glob("*.whl")
    recipe = {
        "package": {"name": conda_name, "version": wheel.name.split("-")[1]},
        "build": {"noarch": "python", "script": f"pip install --no-deps {wheel}"},
        "requirements": {"host": ["python", "pip"], "run": ["python"]},
    }
    (folder / "wheel.yaml").write_text(json.dumps(recipe))
    run_in("tools", "rattler-build", "build", "-r", "wheel.yaml", "-c", "conda-forge", cwd=folder)
    (folder / "dist/conda").mkdir(parents=True)
    (folder / "output/noarch").rename(folder / "dist/conda/noarch")


def build_deepspeed(folder, source):
    """With the edits that docs/guides/deepspeed.md gives."""
    provide(folder, "hjson-py", "hjson")
    recipe_gen("init", source, "-o", folder)
    fp6 = 'name = "deepspeed.inference.v2.kernelsinference_core_ops"'
    users = (f'name = "deepspeed.ops.{op}_op"' for op in ("aio.async_io", "gds.gds"))
    edits = {
        **{n: f'{n}\nloads-after = ["deepspeed.ops.pin_memory.pin_memory_op"]' for n in users},
        "# DS_BUILD_OPS =": "DS_BUILD_OPS =",
        "host = [": 'host = ["libaio", "libgomp", "cutlass", "py-cpuinfo", ',
        fp6: f'{fp6}\ndispatched = ["QUANT_GEMM_Kernel"]',
    }
    for old, new in edits.items():
        edit(folder / "recipe-gen.toml", old, new)
    return [len(edits), *in_one_command(folder, folder, "12.9")[1:]]


def in_one_command(folder, source, cuda="13.0"):
    start, flags = os.times(), ("--cuda", cuda, "--arch", "9.0", "--format", "v1", "-o", folder)
    said = run_in("tools", "python", "-m", "recipe_gen", "build", source, *flags, cwd=folder).stdout
    spent, (package,) = since(start), folder.glob("dist/conda/linux-64/*.conda")
    run_in("tools", "cph", "extract", package, "--dest", folder / "files")
    assert archs_in(folder / "files") == "sm_90"
    return [0, spent, re.search(r"(\d+ of \d+) modules are sound", said)[1], "sm_90", "`build`"]


def lint(folder, source):
    recipe_gen("init", source, "-o", folder)
    for form in ("meta", "v1"):
        render(folder, "--format", form)
        assert "fine form" in run_in("tools", "conda-smithy", "recipe-lint", cwd=folder).stdout
        run_in("tools", "shellcheck", folder / "recipe/build.sh")
    return [0, "", "", "", "both formats render and lint"]


def refuse(folder, source):
    result = recipe_gen("init", source, "-o", folder, check=False)
    assert result.returncode == 2, result.stdout
    assert "csrc/fast_hadamard_transform_cuda.cu" in result.stdout
    return ["", "", "", "", "refused, with its missing sources named"]


def force(folder, source, ops, unforced_error=None):
    """Builds in parallel from clean, for 9.0 and for 10.0, which these releases misread."""
    run("unearth", "--no-binary", "-d", folder, source)
    with tarfile.open(*folder.glob("*.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    (project,) = folder.glob("*/")
    options = {"cwd": project, "env": CUDA | {f"DS_BUILD_{op}": "1" for op in ops}}
    command = ["python", "setup.py", "build_ext", "-j2"]
    if unforced_error:
        # With what a user would try first: the arch list, and a standard that torch accepts.
        plain = ["env", "TORCH_CUDA_ARCH_LIST=9.0", "NVCC_APPEND_FLAGS=-std=c++17", *command]
        plain += ["-t", folder / "unforced", "-b", folder / "unforced"]
        assert unforced_error in run_in("cuda-torch", *plain, check=False, **options).stdout
    start = os.times()
    forced = ["python", "-m", "recipe_gen", "exec", "--cuda", "12.9", "--arch", "9.0;10.0", "--"]
    run_in("cuda-torch", *forced, *command, **options)
    spent = since(start)
    modules = list(project.glob("build/**/*.so"))
    for module in modules:
        run_in("cuda-torch", "python", "-c", LOAD, module, env=CUDA)
        assert not re.search(r"%[yz]mm", run("objdump", "-d", module).stdout), f"AVX in {module}"
    assert (len(modules), archs_in(project / "build")) == (len(ops), "sm_100 sm_90")
    built = f"`exec`: {', '.join(ops).lower()}; no AVX"
    return ["", spent, f"{len(modules)} of {len(ops)}", "sm_90 sm_100", built]


CASES = {
    "torchsort==0.1.10": (build, "9.0"),
    "torch-spline-conv==1.2.2": (build, "9.0"),
    "torch-scatter==2.1.2": (build, "9.0"),
    "causal-conv1d==1.7.0": (build, "8.6"),
    "deepspeed==0.20.3": (build_deepspeed,),
    "cuvec==6.0.1": (in_one_command,),
    "pyscamp==4.0.3": (in_one_command,),
    "pycudwt==1.0.2": (in_one_command,),
    "flash-attn==2.8.3.post2": (lint,),
    "fast-hadamard-transform==1.1.0": (refuse,),
    "deepspeed==0.8.1": (force, ["QUANTIZER"], 'no operator "+" matches these operands'),
    "deepspeed==0.9.0": (force, ["TRANSFORMER_INFERENCE", "CPU_ADAM"]),
}


def main(*names):
    print("| Project | Lines edited | Minutes (of CPU) | Modules loaded | Archs | Also |")
    print("|---|--:|--:|---|---|---|")
    failed = False
    for source, (case, *arguments) in CASES.items():
        if names and not source.startswith(names):
            continue
        with tempfile.TemporaryDirectory() as folder:
            try:
                row = case(Path(folder), source, *arguments)
            except AssertionError as error:
                failed, row = True, ["FAILED"]
                print(error, file=sys.stderr)
        cells = [source.replace("==", " "), *map(str, row), *[""] * (5 - len(row))]
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
