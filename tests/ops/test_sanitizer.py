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

SMALL_CASES = """
import itertools, re, sys, torch, dsops
from dsops._selftest import cases, models, outputs_and_gradients
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    for width in (5, 64, 77, 2048, 2051, 33001):
        for name, args in cases((1, 3, 1, width), dtype, "cuda").values():
            outputs_and_gradients(getattr(dsops, name), args)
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
for label in ("add_rms_norm", "layer_norm"):  # several turns of the backward kernel's loop
    name, args = cases((1, 1, 700, 4096), torch.bfloat16, "cuda")[label]
    outputs_and_gradients(getattr(dsops, name), args)
name, args = cases((1, 1, 50, 16387), torch.bfloat16, "cuda")["layer_norm"]  # and in a cluster
outputs_and_gradients(getattr(dsops, name), args)
for width in (77, 2080):
    for label, check in models.checks(width, torch.bfloat16, "cuda"):
        # initcheck does not see cuBLAS write its results, which Hopper does with bulk copies.
        if sys.argv[1] != "initcheck" or not re.search("linear_cross|many rows", label):
            check()
torch.cuda.synchronize()
print("ran all cases")
"""


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_no_finding(tool):
    assert shutil.which("compute-sanitizer"), "put the CUDA toolkit's compute-sanitizer on PATH"
    # initcheck has to see torch's kernels write the inputs.
    only_ours = [] if tool == "initcheck" else ["--kernel-name", "kns=dsops"]
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *only_ours]
    command += ["--print-limit", "5", "--show-backtrace", "device"]
    # Without the cache each tensor is an allocation of its own, so one byte too far is seen.
    env = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(
        [*command, sys.executable, "-c", SMALL_CASES, tool],
        env=env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[:4000] + result.stderr[-2000:]
    assert "ran all cases" in result.stdout
