"""The GPU's kernels and launchers, run on the CPU in the place of the CPU's kernels."""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dsops
from op_builder import sources
from op_builder.build import CSRC
from support import ROOT, run

EMULATOR = ROOT / "tests/emulator"
# A vector access that a GPU would fault on stops the process.
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-fno-strict-aliasing", "-fsanitize=alignment"]
FLAGS += ["-fsanitize-undefined-trap-on-error", f"-I{CSRC}"]
KERNEL_FLAGS = [f"-I{EMULATOR}", "-include", EMULATOR / "cuda_runtime.h", "-x", "c++"]
API_FLAGS = ["-DDSOPS_CPU", "-DDSOPS_RUN=dsops_cpu_run"]

# The widths take the aligned kernel, the general one, and the one for rows that a cluster shares.
SOFTMAX_CHECKS = """
import torch
from dsops._selftest import cases, check_op

torch.manual_seed(0)
passed = 0
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    for width in (256, 77, 33001):
        for name, args in cases((1, 1, 2, width), dtype, "cpu").values():
            if name == "softmax":
                check_op(name, args)
                passed += 1
print(passed, "passed")
"""


def install_with_emulated_kernels(folder, gpu_sources):
    """Copies dsops into the folder, with a CPU library that holds only these GPU sources."""
    package = shutil.copytree(Path(dsops.__file__).parent, folder / "dsops")
    flags = dict.fromkeys(gpu_sources, KERNEL_FLAGS)
    flags |= {"api/args.cpp": API_FLAGS, "api/run.cpp": API_FLAGS}

    def compile_source(name):
        output = folder / (name.replace("/", "_") + ".o")
        run(os.environ["CXX"], *flags[name], *FLAGS, "-c", CSRC / name, "-o", output)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, flags))
    run(os.environ["CXX"], "-shared", *objects, "-o", package / "lib/libdsops_cpu.so.0")

    print_maps = "import dsops._cpu; print(open('/proc/self/maps').read())"
    maps = run(sys.executable, "-c", print_maps, env={"PYTHONPATH": str(folder)}).stdout
    assert f"{package}/lib/libdsops_cpu" in maps


def test_softmax_and_its_gradient_are_right(tmp_path):
    install_with_emulated_kernels(tmp_path, ["softmax/gpu.cu"])
    env = {"PYTHONPATH": str(tmp_path), "EMULATED_ARCH": "90"}
    assert "45 passed" in run(sys.executable, "-c", SOFTMAX_CHECKS, env=env).stdout


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["70", "90"], ids=["plain", "clusters and tensor cores"])
def test_the_op_suite_passes(arch, tmp_path):
    install_with_emulated_kernels(tmp_path, [source.gpu for source in sources.find(CSRC)])
    env = {"PYTHONPATH": str(tmp_path), "EMULATED_ARCH": arch}
    suite = [
        f"tests/ops/test_{name}.py"
        for name in ("values", "memory", "quantize", "adamw", "loss", "linear", "fp8")
    ]
    output = run(sys.executable, "-m", "pytest", "-q", *suite, cwd=ROOT, env=env).stdout
    assert int(re.search(r"(\d+) passed", output)[1]) > 400
