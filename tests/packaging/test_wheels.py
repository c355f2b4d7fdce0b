"""Wheels from dsops's sdist, built in isolation and away from the checkout."""

import json
import re
import sys
import zipfile

import pytest

from support import ROOT, SELFTEST_PASSED, checkout, needs_debian, recipe_gen, run, run_on_debian


@pytest.mark.slow
@needs_debian("g++", "hipcc")
@pytest.mark.parametrize("backend", ["cpu", "rocm"])
def test_the_sdist_builds_a_wheel(backend, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "-n", "-o", tmp_path, ROOT / "dsops")
    run_on_debian("python3", "-m", "venv", "--system-site-packages", tmp_path / "venv")
    pip = [f"DSOPS_BACKEND={backend}", "PYTORCH_ROCM_ARCH=gfx1030", tmp_path / "venv/bin/pip"]
    run_on_debian(
        *pip, "wheel", "--no-deps", "--no-cache-dir", *tmp_path.glob("*.gz"), cwd=tmp_path
    )
    (wheel,) = tmp_path.glob("*.whl")
    promise = ("--cuda", "none") if backend == "cpu" else ("--arch", "gfx1030")
    assert recipe_gen("audit", wheel, "--manifest", ROOT, *promise).stdout.endswith("findings.\n")
    run_on_debian(*pip, "install", "--no-deps", wheel)
    assert SELFTEST_PASSED in run_on_debian(tmp_path / "venv/bin/dsops", "selftest").stdout


@pytest.mark.slow
def test_the_documented_dockerfile_builds_a_cuda_wheel_that_passes_its_audit(tmp_path):
    (text,) = re.findall(
        r"```dockerfile\n(.*?)```", (ROOT / "docs/guides/wheels.md").read_text(), re.S
    )
    steps = re.findall(r"^RUN (.*)", text.partition("WORKDIR")[2].replace("\\\n", ""), re.M)
    # conda's compilers link their own folder into the RPATH, which the image's do not.
    bare = ("env", "-u", "LDFLAGS", "CXX=/usr/bin/g++", "NVCC_PREPEND_FLAGS=", "ARCHS=9.0")
    project = checkout(tmp_path)
    outputs = [run(*bare, "sh", "-c", step, cwd=project).stdout for step in steps]
    assert outputs[-1].endswith("GPU code in 1 of 4 native files. No findings.\n")
    with zipfile.ZipFile(*project.glob("dist/*.whl")) as wheel:
        assert json.loads(wheel.read("dsops/_build.json"))["archs"] == ["9.0+PTX"]
        assert b"NVIDIA" in wheel.read("dsops-0.1.0.dist-info/licenses/NVIDIA-CUDA-EULA.txt")
