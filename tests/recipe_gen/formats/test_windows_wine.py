"""The batch files, the forced toolchain and the op test, under wine.

There is no MSVC here. mingw links the modules, and NVIDIA's nvcc.exe is only asked for its plan.
"""

import json
import random
import re
import shutil

import pytest

import windows
from support import TINY, edit
from windows import on_z

pytestmark = [pytest.mark.slow, windows.needs_wine, windows.needs_mingw]

RECORDING = """[build]\ninstall = [{ if = "win", then = '"%PYTHON%" record.py' }]\n"""
COPYING = """
import os, shutil
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class Build(build_ext):
    def run(self):
        os.makedirs(self.build_lib, exist_ok=True)
        name = os.environ["CUDAARCHS"] if os.environ.get("TINY_CUDA") else "cpu"
        shutil.copy(os.environ.get("FAULT", name) + ".pyd", self.get_ext_fullpath("tiny_kernels"))

setup(name="tiny", version="1.10", py_modules=[], cmdclass={"build_ext": Build},
      ext_modules=[Extension("tiny_kernels", ["module.c"])])
"""


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    with windows.Wine(tmp_path_factory.mktemp("wine")) as wine:
        wine.install_python()
        yield wine


@pytest.fixture
def render(cli, project):
    def call(more="", *flags):
        edit(project, "[matrix]", f'{more}\n[matrix]\nplatform = "win-64"')
        code, _, error = cli("render", project, *flags)
        assert code == 0, error
        return project.parent

    return call


def test_each_variant_gets_its_archs_and_switches(wine, render, project):
    edit(project, '"12.9"]', '"12.6", "12.9", "13.0"]')
    edit(project, "[switches]", '[switches]\nnvcc-flags = ["-DA"]\ncxx-flags = ["-DB=1"]')
    folder = render(RECORDING)
    cpu = wine.environment(folder, "None")
    assert (cpu["DISTUTILS_USE_SDK"], cpu["MAX_JOBS"], cpu["_CL_"].strip()) == ("1", "3", "-DB#1")
    assert not {"TINY_CUDA", "TORCH_CUDA_ARCH_LIST", "NVCC_APPEND_FLAGS"} & cpu.keys()
    for cuda, oldest, newest in [
        ("12.8", "6.0", "9.0"),
        ("12.9", "6.0", "12.0"),
        ("13.10", "7.5", "12.0"),
    ]:
        seen = wine.environment(folder, cuda, env={"NVCC_APPEND_FLAGS": "-x"})
        assert re.fullmatch(rf"{oldest};.*;{newest}\+PTX", seen["TORCH_CUDA_ARCH_LIST"])
        assert (seen["TINY_CUDA"], seen["NVCC_APPEND_FLAGS"]) == ("1", "-x -DA")
    for cuda, env in [("12.4", {}), ("14.0", {}), ("12.9", {"target_platform": "win-arm64"})]:
        result = wine.build(folder, cuda, env=env, check=False)
        assert (result.returncode, "has no variant for" in result.stdout) == (1, True)


def hostile_texts(count):
    pieces = [*'""%%!^&|<>() \\;=,\'`$a1', "%PATH%", "!PATH!", "%1", "& echo x > hit &", '\\"']
    draw = random.Random(0)
    return ["a" + "".join(draw.choices(pieces, k=draw.randint(1, 8))) for _ in range(count)]


def test_users_text_stays_text(wine, render, project):
    texts = {f"V{index}": text for index, text in enumerate(hostile_texts(150))}
    pairs = ", ".join(f"{name} = {json.dumps(text)}" for name, text in texts.items())
    edit(project, 'TINY_CUDA = "1"', pairs)
    folder = render(RECORDING)
    seen = wine.environment(folder, "12.9")
    assert {name: seen.get(name) for name in texts} == texts
    assert not (folder / "hit").exists()


@pytest.mark.parametrize("forcing", ["", '[forcing]\nparts = ["parallel"]'])
def test_users_text_reaches_pip_as_it_is(wine, render, project, forcing):
    settings = [f"k={text}" for text in hostile_texts(60)]
    conditional = '{ if = "cpu or python < 3.9", then = "a=& b", else = "c=d" }'
    folder = render(
        f"{forcing}\n[build]\nconfig-settings = [{json.dumps(settings)}, {conditional}]"
    )
    (folder / "pip.py").write_text("import record")
    arguments = wine.environment(folder, "None")["argv"]
    assert arguments[5:] == [f"--config-settings={setting}" for setting in [*settings, "a=& b"]]


def test_conditions_and_expanded_values(wine, render, project):
    conditions = {
        "cuda >= 12.9 and python == 3.13": True,
        "python < 3.13 or cuda == 13": False,
        "not (cpu or cuda == 12.8) and blas != 'mkl'": False,
        "blas == 'x' or not (python > 3.13 or cross)": True,
        "unix or cuda < 12.9": False,
        "win-64 and cuda != 12.9": False,
    }
    steps = [
        f'{{ if = "win and ({condition})", then = "set S{n}=1" }}'
        for n, condition in enumerate(conditions)
    ]
    values = 'A = { expand = "${PREFIX}\\\\${NONE:-a b}$$" }, B = { expand = "$B;${A:-c}" }'
    edit(project, 'TINY_CUDA = "1"', values)
    folder = render(f"{RECORDING}before = [{', '.join(steps)}]")
    seen = wine.environment(folder, "12.9", env={"blas": "mkl", "B": "x&y"})
    assert [f"S{n}" in seen for n in range(len(conditions))] == list(conditions.values())
    assert (seen["A"], seen["B"]) == (on_z(wine.prefix) + "\\a b$", "x&y;" + seen["A"])


@pytest.mark.parametrize("forcing", ["", '[forcing]\nparts = ["parallel"]'])
def test_a_step_that_fails_stops_the_build(wine, render, forcing):
    failing = """{ if = "win", then = 'python -c "raise SystemExit(-3)"' }"""
    folder = render(f"{forcing}\n{RECORDING}before = [{failing}]")
    (folder / "record.py").write_text("open('ran', 'w')")
    assert wine.build(folder, "None", check=False).returncode
    assert not (folder / "ran").exists()


def test_torchs_own_list_is_followed_and_recorded(wine, render, project):
    edit(project, "[requirements]", "[requirements]\nlinks-torch = true")
    folder = render(RECORDING, "--torch", "2.10", "--arch", "torch")
    seen = wine.environment(folder, "12.9", env={"CF_TORCH_CUDA_ARCH_LIST": "8.0;9.0+PTX"})
    assert (seen["TORCH_CUDA_ARCH_LIST"], seen["CUDAARCHS"]) == ("8.0;9.0+PTX", "80-real;90")
    record = wine.prefix / "share/recipe-gen/tiny.archs"
    assert record.read_text().split() == ["sm_80", "sm_90", "compute_90"]
    assert "sets no CF_TORCH" in wine.build(folder, "12.9", check=False).stdout


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (None, "ok tiny_kernels: 2 functions sm_80 sm_90 compute_90"),
        ("cpu", "holds no GPU code"),
        ("arch", "lacks sm_80 in 1 of its 1 fatbins"),
        ("function", "has no function scale_bf16"),
        ("gone", "It needs gone.dll."),
        ("nvcuda", "needs nvcuda.dll, so it was not loaded"),
    ],
)
def test_pip_installs_a_pyd_and_the_op_test_judges_it(wine, render, tmp_path, fault, verdict):
    folder = render('[build]\nmissing-libraries = ["libcuda.so.1"]', "--arch", "8.0 9.0")
    (folder / "setup.py").write_text(COPYING)
    source, flags = (TINY / "module.c").read_text(), []
    if fault in ("gone", "nvcuda"):
        flags = [windows.library(tmp_path / f"{fault}.dll", "void other(void) {}")]
        source += "void other(void); void f(void) { other(); }"
    flags += [f"-I{wine.prefix}/include", "-DMS_WIN64", wine.prefix / "python313.dll"]
    if fault == "function":
        flags.append("-DWITHOUT_BF16")
    archs = {"cpu": "", "arch": "sm_90 compute_90"}.get(fault, "sm_80 sm_90 compute_90")
    windows.library(folder / f"{fault or '80-real;90'}.pyd", source, archs, *flags)
    wine.build(folder, "12.9", env={"FAULT": fault} if fault else {})
    # wine has an nvcuda.dll of its own in some builds.
    env = {"WINEDLLOVERRIDES": "wbemprox=d;nvcuda=d"}
    test = ("-B", "recipe_gen_runtime", "test", "runtime.json", "12.9")
    result = wine(wine.python, *test, cwd=folder / "recipe", env=env, check=False)
    assert verdict in result.stdout
    assert result.returncode == (fault not in (None, "nvcuda"))


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    """NVIDIA's nvcc.exe, and a cl.exe that tells it no more than a version."""
    folder = tmp_path_factory.mktemp("cuda")
    programs = windows.unpacked("nvidia-cuda-nvcc==13.0.88", folder) / "nvidia/cu13/bin"
    msvc = folder / "VC/Tools/MSVC/14.44.35207/bin/HostX64/x64"
    msvc.mkdir(parents=True)
    (folder / "VC/Auxiliary/Build").mkdir(parents=True)
    for name in ("vcvarsall.bat", "vcvars64.bat"):  # by which nvcc knows Visual Studio
        (folder / "VC/Auxiliary/Build" / name).write_text("@echo off\n")
    answers = r"__NV_X86_64__\n__NV_CPLUSPLUS 199711\n__NV_MSC_VER 1944\n__NV_MSVC_LANG 201402"
    (folder / "cl.c").write_text(f'#include <stdio.h>\nint main(void) {{ puts("{answers}"); }}')
    windows.mingw(folder / "cl.c", "-o", msvc / "cl.exe")
    return programs, msvc


AT_HOME = "[os.environ['CUDA_HOME'] + r'\\bin\\nvcc', *flags]"
CALLS = {
    "by name": "subprocess.check_call(['nvcc', *flags])",
    "from CUDA_HOME": f"subprocess.check_call({AT_HOME})",
    "in a shell": f"subprocess.check_call({AT_HOME}, shell=True)",
    "by a program": "os.system(' '.join([os.environ['PYTORCH_NVCC'], *flags]))",
    "with a file": "open('f', 'w').write(' '.join(flags)); os.system('nvcc -optf f')",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_nvcc_gets_the_requested_archs(wine, render, toolkit, call):
    folder = render(f'[forcing]\nparts = ["compilers"]\n{RECORDING}', "--arch", "8.0 9.0")
    flags = ["--dryrun", "--use-local-env", "-arch=sm_75", "-c", on_z(folder / "kernel.cu")]
    (folder / "record.py").write_text(f"import os, subprocess\nflags = {flags!r}\n{call}\n")
    log = wine.build(folder, "12.9", path=toolkit).stdout
    assert set(re.findall(r"ptxas.* -arch=(sm_\d+)", log)) == {"sm_80", "sm_90"}, log
    assert "1 x archs: compute_75 sm_75 -> compute_90 sm_80 sm_90" in log


PROBING = """
import json, shutil, subprocess, torch
from setuptools._distutils.command.build_ext import build_ext as step
smi = shutil.which("nvidia-smi") and subprocess.getoutput("nvidia-smi --query-gpu=compute_cap")
is_serial = step._build_extensions_parallel is step._build_extensions_serial
print(json.dumps([torch.cuda.is_available(), smi, bool(shutil.which("nvcc")), is_serial]))
"""


def test_probes_are_answered_from_the_variant(wine, render, toolkit):
    folder = render(f'[forcing]\nparts = ["gpu-probes", "parallel"]\n{RECORDING}', "--arch", "8.6")
    (folder / "record.py").write_text(PROBING)
    (folder / "torch.py").write_text(
        "class version: cuda, hip = '12.9', None\nclass cuda: is_available = lambda: False\n"
    )
    log = {cuda: wine.build(folder, cuda, path=toolkit).stdout for cuda in ("12.9", "None")}
    assert r'[true, "compute_cap\n8.6", true, true]' in log["12.9"]
    assert "[false, null, false, true]" in log["None"]


def test_explain_reads_what_windows_tools_say(wine, toolkit, cli, tmp_path):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    python = (wine.python, "-c")
    for cause, command in {
        "no-msvc": (toolkit[0] / "nvcc.exe", "-c", "kernel.cu"),
        "no-msvc]": (wine.python, "setup.py", "build"),
        "no-pybind11": (*python, "import pybind11"),
        "no-program-on-windows": (*python, "import subprocess; subprocess.run(['ninja'])"),
    }.items():
        (tmp_path / "log").write_text(wine(*command, cwd=tmp_path, check=False).stdout)
        assert f"Cause [{cause}" in cli("explain", tmp_path / "log")[1]
