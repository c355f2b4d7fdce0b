"""The kernel for arch 9.0a, as far as it can be checked with no GPU."""

import os
import re

import pytest

from op_builder import plan, sources, target
from op_builder.build import CSRC
from op_builder.toolchain import Gpu, Toolchain
from support import run

KERNELS = """
#include "linear/hopper/kernel.cuh"
namespace dsops::hopper {
template __global__ void hopper_linear_kernel<bf16, Shape<kInt4, 8>>(
    const __grid_constant__ Product<bf16>);
template __global__ void hopper_linear_kernel<fp16, Shape<kFp8, 256>>(
    const __grid_constant__ Product<fp16>);
}
"""


@pytest.mark.long
def test_its_products_overlap_and_its_sums_stay_in_registers(tmp_path):
    """ptxas only remarks on it when it has to run the products one at a time."""
    (tmp_path / "kernels.cu").write_text(KERNELS)
    options = ("-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-cubin", "-Xptxas=-v")
    compiler = ("nvcc", "-ccbin", os.environ["CXX"], f"-I{CSRC}")
    log = run(*compiler, *options, "kernels.cu", cwd=tmp_path).stdout
    assert "Performance Loss" not in log
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * 3  # with lower_flags_kernel


@pytest.mark.parametrize(
    ("archs", "cuda", "is_built"),
    [
        ("8.0;9.0+PTX", "12.9", True),
        ("9.0a", "13.0", True),
        ("8.9+PTX;10.0", "13.0", False),
        ("9.0", "12.2", False),
    ],
)
def test_it_is_built_for_its_own_arch_alone(archs, cuda, is_built):
    wanted = target.from_environment({"DSOPS_BACKEND": "cuda", "TORCH_CUDA_ARCH_LIST": archs})
    tools = Toolchain("ninja", (), ("c++",), None, Gpu("nvcc", cuda, ()))
    steps = plan.library_steps("cuda", sources.find(CSRC), wanted, tools)
    compiles = [step for step in steps if f"compile csrc/{sources.HOPPER}" in step]
    assert [re.findall(r",code=(\w+)", step) for step in compiles] == [["sm_90a"]] * is_built
    assert ("-DDSOPS_HAS_HOPPER_KERNELS" in "".join(steps)) == is_built
