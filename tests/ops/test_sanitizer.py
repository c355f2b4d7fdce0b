"""Runs the small GPU cases again under compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

START = """
import itertools, re, sys, torch, dsops
from dsops._selftest import cases, models, outputs_and_gradients
DTYPES = (torch.float32, torch.float16, torch.bfloat16)

def run(shape, dtype, labels=()):
    for label, (name, args) in cases(shape, dtype, "cuda").items():
        if label in (labels or [label]):
            print(label, shape, dtype, flush=True)
            outputs_and_gradients(getattr(dsops, name), args)
"""
CASES = {
    "rows": """
for dtype, width in itertools.product(DTYPES, (5, 64, 77, 2048, 2051)):
    run((1, 3, 1, width), dtype)
run((1, 1, 700, 4096), torch.bfloat16, ("add_rms_norm", "layer_norm"))  # several turns of a loop
""",
    "clusters": """
for dtype in DTYPES:
    run((1, 3, 1, 33001), dtype)
run((1, 1, 50, 16387), torch.bfloat16, ("layer_norm",))
""",
    "quantizers": """
for dtype, width in itertools.product(DTYPES, (5, 64, 77, 2048, 2051, 33001)):
    x = torch.randn(3, width, device="cuda").to(dtype)
    for options in itertools.product(("int8", "int4"), (16, 2**20), (False,), (False, True)):
        dsops.dequantize(dsops.quantize(x, *options))
    for group in (16, 2**20):
        dsops.dequantize(dsops.swiglu_quantize(x, x, "fp8", group))
        dsops.add_rms_norm_quantize(x, x, x[0], 1e-6, "int8", group)
    parameters = [x.clone(), x[0, 1:]]
    for p in parameters:
        p.grad = torch.ones_like(p)
    dsops.optim.AdamW(parameters, amsgrad=True).step()
""",
    "models": """
for width in (77, 2080):
    for label, check in models.checks(width, torch.bfloat16, "cuda"):
        print(label, width, flush=True)
        # These use cuBLAS. On Hopper, racecheck crashes in it, and initcheck misses its writes.
        if not (sys.argv[1] in ("racecheck", "initcheck") and re.search("linear|quantized", label)):
            check()
    weight = torch.randn(200, width, device="cuda").bfloat16()
    counts = (1, 3, 20, 70) if width > 77 else (1, 3)
    for format, rows in itertools.product(("int4", "int8", "fp8"), counts):
        print(format, rows, width, flush=True)
        dsops.linear(weight[:rows], dsops.quantize(weight, format)).double()
""",
    "quantized products": """
from dsops._quant.expert_linear import expert_linear
from dsops._quant.gated_linear import gated_linear

def stack(count, features, width, format, symmetric):
    weights = torch.randn(count, features, width, device="cuda").bfloat16()
    return dsops.quantize(weights, format, 32, symmetric, search=True, scale_dtype=torch.bfloat16)

for scheme in (("int4", True), ("int8", False)):
    # Split between blocks, between a tile's halves, and several tiles to a block.
    shapes = ((3, 202, 2336), (40, 4002, 800), (150, 130, 1056), (250, 17002, 96))
    shapes += ((250, 17002, 2080), (330, 9002, 4128))  # tiles that pass from block to block
    shapes += ((301, 15002, 544),)  # with two products to a tile, in int4
    for rows, features, width in shapes:
        print(scheme, rows, features, width, flush=True)
        x = torch.randn(rows, width, device="cuda").bfloat16()
        q = stack(2, features, width, *scheme)
        dsops.linear(x, q[1], x.new_ones(features)).double()
        gated_linear(x[:9], q[0], q[1], 0).double()
    for rows in (3, 70):
        experts = torch.randint(-1, 6, (rows,), device="cuda").sort().values
        x = torch.randn(rows, 288, device="cuda").bfloat16()
        expert_linear(x, stack(5, 70, 288, *scheme), experts).double()
""",
}
END = 'torch.cuda.synchronize(); print("ran all cases")'


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_no_finding(tool, kind):
    assert shutil.which("compute-sanitizer"), "put the CUDA toolkit's compute-sanitizer on PATH"
    # initcheck has to see torch's kernels write the inputs.
    only_ours = [] if tool == "initcheck" else ["--kernel-name", "kns=dsops"]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *only_ours]
    command += ["--print-limit", "5", "--show-backtrace", "device"]
    # Without the cache each tensor is an allocation of its own, so one byte too far is seen.
    env = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(
        [*command, sys.executable, "-c", START + CASES[kind] + END, tool],
        env=env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:1000]
    assert "ran all cases" in result.stdout
