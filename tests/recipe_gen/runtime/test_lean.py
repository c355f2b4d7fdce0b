"""Lean headers give what the whole headers give: with torch's, and with ones made to mislead."""

import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import include_paths, library_paths

from benchmarks.builds import same
from lean_headers import TRAPS, install_torch
from support import ROOT, run

STANDARD = "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17"
INCLUDES = [f"-I{folder}" for folder in include_paths()]
CALL = """
import glob, importlib.util, sys, torch
for name in ("factory", "gradient", "layers", "pasted"):
    (path,) = glob.glob(f"{name}.*so") or glob.glob("together.*so")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    module.__spec__.loader.exec_module(module)
    print(*module.result(torch.tensor([1.0, 3.0, 2.0]), torch.float64, torch.device("cpu")))
"""


@pytest.mark.slow
def test_pasted_names_nn_autograd_and_factories_give_the_plain_results(fast, forced, tmp_path):
    plain, lean = (shutil.copytree(ROOT / "tests/projects/lean", tmp_path / n) for n in "ab")
    build = (sys.executable, "setup.py", "build_ext", "--inplace")
    forced(*build, cwd=plain, env={"TOGETHER": "1"})
    output = fast(*build, cwd=lean)
    assert "lean headers left" in output
    assert "NOT LEAN" not in output
    # torch::nn reaches a class through an implicit destructor, which only the compiler sees.
    assert all("layers.cpp" in line for line in output.splitlines() if "ON A RETRY" in line)
    expected = run(sys.executable, "-c", CALL, cwd=plain).stdout
    printed = run(sys.executable, "-c", CALL, cwd=lean).stdout
    assert printed == expected
    assert "grad_fn=<SliceBackward0>) 1" in printed
    assert "tensor([ 7., 21., 14.]) torch::autograd::CppNode<Cube>" in printed


@pytest.mark.slow
def test_nn_and_autograd_work_with_lean_headers(fast, tmp_path):
    compiler, source = os.environ.get("CXX", "c++"), ROOT / "tests/projects/lean/training.cpp"
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    output = fast("c++", STANDARD, abi, *INCLUDES, "-c", source, "-o", "training.o")
    assert "lean headers left" in output
    assert "NOT LEAN" not in output
    folder = Path(library_paths()[0], "libtorch_cpu.so").resolve().parent  # conda's is a link
    libraries = (f"-L{folder}", f"-Wl,-rpath,{folder}", "-ltorch_cpu", "-lc10")
    run(compiler, "training.o", *libraries, cwd=tmp_path)
    names, numbers = run(tmp_path / "a.out").stdout.splitlines()
    assert names == "torch::nn::LinearImpl torch::autograd::CppNode<Cube>"
    # The layer gives 6. Cube makes that 216, and passes back a gradient of 7 * 6.
    assert numbers == f"216 {42 * 3} {42 * 2 * 3}"


KERNELS = """
#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#define AS_IT_IS(...) __VA_ARGS__
namespace {
template <class T> __global__ void scale(at::PackedTensorAccessor32<T, 1> x, T by) {
  CUDA_KERNEL_ASSERT(x.size(0) > 0);
  AS_IT_IS(
    x[threadIdx.x] = x[threadIdx.x] * by + std::numeric_limits<T>::min() + __LINE__;
  )
}
}
void launch(at::Tensor x) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "scale", [&] {
    scale<scalar_t><<<1, 32>>>(x.packed_accessor32<scalar_t, 1>(), 2);
  });
}
"""


@pytest.mark.slow
def test_kernels_and_symbols_are_the_plain_ones(fast, forced, tmp_path):
    (tmp_path / "k.cu").write_text(KERNELS)
    flags = [*INCLUDES, STANDARD, "--expt-relaxed-constexpr", "-Xcompiler=-fPIC"]
    for build, name in ((forced, "plain"), (fast, "lean")):
        output = build("nvcc", *flags, "-c", "k.cu", "-o", f"{name}.o", arch="9.0")
        run("c++", "-shared", f"{name}.o", "-o", f"{name}.so", cwd=tmp_path)
    assert "LEAN" not in output
    plain, lean = tmp_path / "plain.so", tmp_path / "lean.so"
    assert len(same.kernels(plain)) == 4
    assert same.kernels(lean) == same.kernels(plain)
    assert same.symbols(lean) == same.symbols(plain)


@pytest.mark.parametrize("seed", range(4))
def test_what_applies_without_being_named_stays(fast, tmp_path, seed):
    draw = random.Random(seed)
    if seed < 2:
        used, outer = range(len(TRAPS)), ["at", "vendor"][seed]
    else:
        used, outer = draw.sample(range(len(TRAPS)), 6), draw.choice(["torch", "c10::detail"])
    traps = [f"namespace {outer}::n{n} {{ {text} }}" for n, (text, _) in enumerate(TRAPS)]
    draw.shuffle(traps)
    # If this one stayed, the compiler would say so.
    traps.append("template <class> struct Unreached { static_assert(false == true); Nothing x; };")
    traps.append("static inline int unreached(Nothing *first, const char *format, ...);")
    install_torch(tmp_path / "torch", {"ATen/all.h": "\n".join(traps)})
    (project := tmp_path / "project").mkdir()
    lines = []
    for number in used:
        expression = TRAPS[number][1].replace("N::", f"{outer}::n{number}::")
        lines.append(f'printf("%d=%d ", {number}, int({expression}));')
    source = f"#include <cstdio>\n#include <ATen/all.h>\nint main() {{ {' '.join(lines)} }}"
    (project / "main.cpp").write_text(source)
    build = f"c++ -std=c++20 -I{tmp_path}/torch/include -c main.cpp -o main.o && c++ main.o"
    fast("sh", "-c", build, cwd=project)
    assert run(project / "a.out").stdout.split() == [f"{n}=2" for n in used]
