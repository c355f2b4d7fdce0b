"""The audit against cuobjdump, other toolkits, and packages that other people built."""

import collections
import json
import re
import shutil
import sys
import urllib.request
from pathlib import Path

import pytest

from recipe_gen.runtime.gpucode.fatbin import fatbins
from support import ROOT, TINY, recipe_gen, run, run_in

slow = pytest.mark.slow


def conda(command, *arguments):
    manager = shutil.which("micromamba") or shutil.which("mamba")
    return run(manager, command, "--override-channels", "-c", "conda-forge", *arguments).stdout


def audit(*arguments):
    return json.loads(recipe_gen("audit", *arguments, "--json", check=False).stdout)


def listed(cuobjdump, path):
    """How many fatbins have each target. cuobjdump leaves out the suffix f."""
    text = run(cuobjdump, "-lelf", "-lptx", path, check=False).stdout
    images = re.findall(r"\.sm_(\w+?)f?\.(cubin|ptx)$", text, re.MULTILINE)
    return collections.Counter(("sm_" if kind == "cubin" else "compute_") + a for a, kind in images)


def read(path):
    return collections.Counter(t.rstrip("f") for fatbin in fatbins(path) for t in fatbin)


@pytest.fixture(
    scope="module",
    params=["13.0", *(pytest.param(version, marks=slow) for version in ("12.0", "12.9", "newest"))],
)
def toolkit(request, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("cuda") / "env"
    if request.param == "13.0":
        return Path(sys.prefix, "bin")
    if request.param == "newest":
        wheels = ("nvidia-cuda-nvcc", "nvidia-cuda-cuobjdump")
        run(sys.executable, "-m", "pip", "install", "--target", prefix, *wheels)
        return next(prefix.glob("nvidia/cu*/bin"))
    specs = (f"cuda-nvcc-impl={request.param}", "gxx=12")
    conda("create", "-qy", "-p", prefix, *specs)
    return prefix / "bin"


@pytest.mark.parametrize("relocatable", ["-rdc=false", "-rdc=true"])
@pytest.mark.parametrize("compression", ["--no-compress", "-Xfatbin=-compress-all"])
def test_the_reader_agrees_with_cuobjdump(toolkit, tmp_path, compression, relocatable):
    has_families = "compute_100" in run(toolkit / "nvcc", "--list-gpu-arch").stdout
    codes = ["75", "90a", *(["100f", "120"] if has_families else [])]
    flags = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
    flags += ["-gencode=arch=compute_90,code=compute_90", compression, relocatable]
    host = toolkit / "g++" if (toolkit / "g++").exists() else shutil.which("g++")
    nvcc = ("env", "-u", "NVCC_PREPEND_FLAGS", toolkit / "nvcc", "-ccbin", host, "-Xcompiler=-fPIC")
    run(*nvcc, *flags, "-c", TINY / "kernel.cu", cwd=tmp_path)
    run(*nvcc, *flags, "-shared", "--cudart=none", f"-L{toolkit}/../lib", "kernel.o", cwd=tmp_path)
    assert fatbins(tmp_path / "kernel.o") == [{"compute_90", *(f"sm_{code}" for code in codes)}]
    for path in (tmp_path / "kernel.o", tmp_path / "a.out"):
        cuobjdump = shutil.which("cuobjdump", path=toolkit) or "cuobjdump"
        assert read(path) == listed(cuobjdump, path) != {}


@slow
def test_conda_forges_deepspeed(tmp_path):
    spec = "deepspeed=0.14.0=cuda120py312hc073071_201"
    # Only the file is wanted, so its dependencies need not be solvable.
    url = re.search(r'"url": "(.*?)"', conda("search", "--json", spec))[1]
    report = audit(urllib.request.urlretrieve(url, tmp_path / url.rpartition("/")[2])[0])
    every = [f"sm_{code}" for code in (60, 61, 70, 75, 80, 86, 89, 90)]
    assert sorted(module["targets"][:8] for module in report["modules"]) == [[]] + [every] * 14
    findings = {(f["rule"], Path(f["file"]).name.partition(".")[0]) for f in report["findings"]}
    assert {
        ("undeclared-avx", "cpu_adam_op"),
        ("missing-bf16", "transformer_inference_op"),
    } < findings


@slow
def test_numpys_wheel_has_no_finding(tmp_path):
    run(sys.executable, "-m", "pip", "download", "--no-deps", "-d", tmp_path, "numpy")
    report = audit(*tmp_path.glob("*.whl"))
    assert (len(report["modules"]) > 15, report["findings"]) == (True, [])


@slow
def test_libtorch_cuda_in_under_500_mb():
    env = {"CONDA_OVERRIDE_CUDA": "12.9"}
    prefix = run_in("cuda-torch", "printenv", "CONDA_PREFIX", env=env).stdout.split()[-1]
    library = Path(prefix, "lib/libtorch_cuda.so")
    assert read(library) == listed("cuobjdump", library) != {}
    code = "import recipe_gen.cli, resource, sys; recipe_gen.cli.main(sys.argv[1:]);"
    code += "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    out = run(sys.executable, "-c", code, "audit", library, cwd=ROOT).stdout
    assert int(out.split()[-1]) < 500e6 / 1024
