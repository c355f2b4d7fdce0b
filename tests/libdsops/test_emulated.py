"""The GPU's kernels and launchers, run on the CPU in the place of the CPU's own."""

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


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["70", "90"], ids=["plain", "clusters and tensor cores"])
def test_the_op_suite_passes(arch, tmp_path):
    package, cxx = (
        shutil.copytree(Path(dsops.__file__).parent, tmp_path / "dsops"),
        os.environ["CXX"],
    )
    as_gpu = [f"-I{EMULATOR}", "-include", EMULATOR / "cuda_runtime.h", "-x", "c++"]
    files = {source.gpu: as_gpu for source in sources.find(CSRC)}
    files |= {
        f"api/{name}.cpp": ["-DDSOPS_CPU", "-DDSOPS_RUN=dsops_cpu_run"] for name in ("args", "run")
    }

    def compiled(name):
        output = tmp_path / (name.replace("/", "_") + ".o")
        run(cxx, *files[name], *FLAGS, "-c", CSRC / name, "-o", output)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, files))
    run(cxx, "-shared", *objects, "-o", package / "lib/libdsops_cpu.so.0")

    env = {"PYTHONPATH": str(tmp_path), "EMULATED_ARCH": arch}
    maps = "import dsops._cpu; print(open('/proc/self/maps').read())"
    assert f"{package}/lib/libdsops_cpu" in run(sys.executable, "-c", maps, env=env).stdout
    suite = [
        f"tests/ops/test_{name}.py"
        for name in ("values", "memory", "quantize", "adamw", "loss", "linear")
    ]
    output = run(sys.executable, "-m", "pytest", "-q", *suite, cwd=ROOT, env=env).stdout
    assert int(re.search(r"(\d+) passed", output)[1]) > 400
