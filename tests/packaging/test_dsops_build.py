"""dsops's own build: from an sdist, repeatably, and for the oldest processors."""

import hashlib
import os
import shutil
import sys

import pytest

from op_builder.build import CSRC, build
from support import ROOT, SELFTEST_PASSED, needs_debian, run


def test_a_gpu_backend_with_no_arch_list_stops_pip():
    env = {"DSOPS_BACKEND": "cuda", "TORCH_CUDA_ARCH_LIST": ""}
    command = ("install", "--dry-run", "--no-deps", "--no-build-isolation", ROOT / "dsops")
    result = run(sys.executable, "-m", "pip", *command, env=env, check=False)
    assert result.returncode
    assert "dsops: DSOPS_BACKEND=cuda needs the GPU archs" in result.stdout


@needs_debian("qemu-x86_64")
@pytest.mark.slow
def test_the_cpu_kernels_run_on_a_processor_without_avx():
    code = "from dsops._cli import report, selftest; report(); raise SystemExit(selftest())"
    output = run("qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", code).stdout
    assert "isa      baseline" in output
    assert SELFTEST_PASSED in output


@pytest.mark.slow
def test_five_clean_parallel_builds_give_identical_modules(tmp_path):
    env = {**os.environ, "DSOPS_BACKEND": "cuda", "TORCH_CUDA_ARCH_LIST": "9.0", "MAX_JOBS": "8"}
    digests = []
    for attempt in map(str, range(5)):
        csrc = shutil.copytree(CSRC, tmp_path / attempt / "source")
        files = build(tmp_path / attempt / "build", env, csrc=csrc)
        digests.append({file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files})
    assert len(digests[0]) == 5
    assert digests[1:] == digests[:1] * 4
