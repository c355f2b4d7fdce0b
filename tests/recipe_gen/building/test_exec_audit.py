"""`exec` checks the libraries and wheels that its command wrote."""

import os
import re
import shlex
import shutil
import sys
import tarfile

import pytest

from recipe_gen.building.exec.command_line import CommandLine
from recipe_gen.runtime.gpucode.fatbin import fatbins
from support import TINY, edit, recipe_gen, run

KERNEL, NVCC = TINY / "kernel.cu", shutil.which("nvcc")
SHARED = "-shared -Xcompiler -fPIC"
EMPTIED = "__global__ void late(int* x) {\n#if __CUDA_ARCH__ >= 900\n*x = 1;\n#endif\n}\n"


@pytest.fixture
def outcome(tmp_path):
    def call(script, *flags, cwd=tmp_path, arch="8.0 9.0", env=None):
        command = ("exec", "--arch", arch, *flags, "--", "sh", "-ec", script)
        result = recipe_gen(*command, cwd=cwd, check=False, env=env)
        return result.returncode, " ".join(result.stdout.split())

    return call


def wheel(name, *files, needs=""):
    """Shell lines that make one."""
    info = f"{name}-1.dist-info"
    return (
        f"mkdir -p {info} dist; printf 'Name: {name}\\nVersion: 1\\n{needs}' > {info}/METADATA; "
        f"{sys.executable} -m zipfile -c dist/{name}-1-py3-none-any.whl {info} {' '.join(files)}; "
        f"rm -r {info} {' '.join(files)}; "
    )


def test_a_compiler_that_goes_around_the_wrappers_is_named_and_its_gap_fails(outcome):
    script = f"{NVCC} -arch=sm_75 {SHARED} {KERNEL} -o k.so"
    code, out = outcome(script)
    assert (code, "nothing needed changing" in out) == (1, False)
    assert f"NOT FORCED: the build ran {NVCC}" in out
    assert "error [ptx-only] k.so Evidence: It lacks sm_80" in out
    assert outcome(script, "--no-audit")[0] == 0
    code, out = outcome("true")  # the library is no longer this command's
    assert (code, "nothing was examined" in out) == (0, True)


def test_a_floor_explains_its_own_gap_also_in_a_later_command(outcome, tmp_path):
    (tmp_path / "other.cu").write_text("__global__ void other(int* x) { *x = 1; }\n")
    assert "LEFT OUT sm_80" in outcome(f"nvcc -arch=sm_89 -Xcompiler -fPIC -c {KERNEL}")[1]
    assert outcome("$CXX -shared -s kernel.o -o k.so")[0] == 0
    code, out = outcome(f"{NVCC} -arch=sm_75 {SHARED} other.cu kernel.o -o k.so")
    assert (code, "1 of its 2 fatbins fall short, with other." in out) == (1, True)


@pytest.mark.parametrize(("theirs", "expected"), [("sm_90a", 0), ("sm_100a", 0), ("sm_100", 1)])
def test_a_file_for_some_gpus_alone_is_no_gap_but_a_build_for_none_is(outcome, theirs, expected):
    assert outcome(f"nvcc -arch={theirs} {SHARED} {KERNEL} -o k.so")[0] == expected


def test_nor_is_such_a_file_a_gap_under_lto(outcome):
    assert outcome(f"nvcc -arch=sm_100a -dlto {SHARED} {KERNEL} -o k.so", arch="8.0 12.1")[0] == 0


def test_the_kernels_of_nvidias_device_runtime_are_not_the_projects(outcome, tmp_path):
    (tmp_path / "k.cu").write_text(
        "__global__ void child(int* x) { *x = 1; }\n"
        "__global__ void parent(int* x) { child<<<1, 1>>>(x); }\n"
    )
    code, out = outcome(f"nvcc -rdc=true {SHARED} k.cu -o k.so")
    assert (code, "GPU code in 1 native files" in out) == (0, True)
    assert outcome(f"{NVCC} -arch=sm_80 -rdc=true {SHARED} k.cu -o k.so")[0] == 1


def test_an_emptied_kernel_fails_unless_the_manifest_explains_it(outcome, project):
    project.with_name("late.cu").write_text(EMPTIED)
    script = f"nvcc {SHARED} late.cu -o tiny_kernels.so"
    code, out = outcome(script, cwd=project.parent)
    assert (code, "for sm_80, these kernels are a bare return or trap: late." in out) == (1, True)
    edit(project, "functions =", 'dispatched = ["late"]\nfunctions =')
    assert outcome(script, cwd=project.parent)[0] == 0
    edit(project, '"tiny_kernels"', '"tiny_{backend}"')
    assert outcome("cp tiny_kernels.so tiny_cuda.so", cwd=project.parent)[0] == 0
    assert outcome("cp tiny_kernels.so tiny_other.so", cwd=project.parent)[0] == 1


def test_a_library_is_judged_although_the_build_deletes_it(outcome):
    script = f"cd $(mktemp -d); nvcc -rdc=true -nodlink {SHARED} {KERNEL} -o k.so; rm -r $PWD"
    code, out = outcome(script, arch="8.0")
    assert (code, "[no-device-link]" in out) == (1, True)


def test_a_wheel_is_judged_and_those_that_it_needs_are_not(outcome):
    fetched = f"{NVCC} -arch=sm_75 {SHARED} {KERNEL} -o k.so; " + wheel("other", "k.so")
    code, out = outcome(fetched)
    assert (code, "dist/other-1-py3-none-any.whl k.so" in out) == (1, True)
    assert outcome(fetched + wheel("ours", needs="Requires-Dist: Other>=1"))[0] == 0


def test_a_cpu_only_extension_of_a_cuda_project_fails(outcome, project):
    project.unlink()
    code, out = outcome(f"{sys.executable} setup.py build_ext -i", cwd=project.parent)
    assert (code, "[no-device-code]" in out) == (1, True)


def test_our_folder_in_a_wheel_is_reported(outcome):
    script = "echo \"home = '$CUDA_HOME'\" > config.py; " + wheel("ours", "config.py")
    assert "folder is named in config.py" in outcome(script)[1]


BACKEND = """
import os, subprocess, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    arch = os.environ["TORCH_CUDA_ARCH_LIST"][:3].replace(".", "")
    subprocess.check_call(f"nvcc -arch=sm_{arch} -shared -Xcompiler -fPIC k.cu -o k.so".split())
    tag = "py3-none-linux_" + os.uname().machine
    info = {
        "METADATA": "Metadata-Version: 2.1\\nName: demo\\nVersion: 1\\n",
        "WHEEL": f"Wheel-Version: 1.0\\nRoot-Is-Purelib: false\\nTag: {tag}\\n",
        "RECORD": "demo/k.so,,\\n" + "".join(
            f"demo-1.dist-info/{name},,\\n" for name in ("METADATA", "WHEEL", "RECORD")
        ),
    }
    with zipfile.ZipFile(f"{folder}/demo-1-{tag}.whl", "w") as wheel:
        wheel.write("k.so", "demo/k.so")
        for name, text in info.items():
            wheel.writestr(f"demo-1.dist-info/{name}", text)
    return f"demo-1-{tag}.whl"
"""
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "demo"
version = "1"
"""


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_an_installer_builds_again_and_what_it_installs_is_judged(outcome, tmp_path, installer):
    if installer == "uv" and not shutil.which("uv"):
        pytest.skip("needs uv")
    for name in ("demo-1", "sdists", "work"):
        (tmp_path / name).mkdir()
    shutil.copy(KERNEL, tmp_path / "demo-1/k.cu")
    (tmp_path / "demo-1/backend.py").write_text(BACKEND)
    (tmp_path / "demo-1/pyproject.toml").write_text(PYPROJECT)
    with tarfile.open(tmp_path / "sdists/demo-1.tar.gz", "w:gz") as sdist:
        sdist.add(tmp_path / "demo-1", "demo-1")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python, cache = tmp_path / "env/bin/python", tmp_path / "cache"
    if installer == "pip":
        install = f"{sys.executable} -m pip --python {python} install"
    else:
        install = f"uv pip install --python {python}"
    install += f" --no-index --find-links {tmp_path}/sdists --no-build-isolation demo"
    env = {"PIP_CACHE_DIR": str(cache), "UV_CACHE_DIR": str(cache), "PIP_CONFIG_FILE": os.devnull}
    first = ("env", "-u", "PIP_NO_CACHE_DIR", "TORCH_CUDA_ARCH_LIST=9.0", "sh", "-c", install)
    run(*first, env=env)
    (library,) = tmp_path.glob("env/lib/*/site-packages/demo/k.so")
    options = {"cwd": tmp_path / "work", "arch": "8.0", "env": env}

    code, out = outcome(install, **options)  # "already satisfied"
    assert (code, "left this file from an earlier build" in out) == (1, True)
    if installer == "pip":  # whose flag overrides the variable that turns its cache off
        code, out = outcome(f"{install} --force-reinstall --cache-dir {cache}", **options)
        assert (code, f"[missing-arch] {library}" in out) == (1, True)
    code, out = outcome(f"{install} --force-reinstall", **options)
    assert (code, "Examined: the installed demo 1" in out) == (0, True)
    assert {"sm_80", "compute_80"} in fatbins(library)


def test_an_installer_that_leaves_nothing_is_no_pass(outcome, tmp_path):
    (tmp_path / "none.txt").touch()
    code, out = outcome(f"{sys.executable} -m pip install --no-index -r none.txt")
    assert (code, "[nothing-examined]" in out) == (1, True)


def test_a_prebuilt_wheel_needs_only_some_code_for_each_gpu(outcome, tmp_path):
    info = tmp_path / "built/demo-1.dist-info"
    info.mkdir(parents=True)
    run("nvcc", "-arch=sm_89", *SHARED.split(), KERNEL, "-o", info.with_name("k.so"))
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: demo\nVersion: 1\n")
    (info / "WHEEL").write_text("Tag: py3-none-manylinux_2_28_x86_64\n")
    (info / "RECORD").write_text("k.so,,\n")
    (tmp_path / "work").mkdir()
    options = {"cwd": tmp_path / "work", "env": {"BUILT": str(info.parent)}}
    assert outcome("cp -r $BUILT one", arch="9.0", **options)[0] == 0
    code, out = outcome("cp -r $BUILT two", arch="8.0 9.0", **options)
    assert (code, "cannot run on sm_80. " in out, "prebuilt wheel" in out) == (1, True, True)


def test_a_build_that_is_up_to_date_is_held_to_the_asked_archs(outcome, tmp_path):
    rule = f"rule nvcc\n  command = nvcc -arch=sm_90 {SHARED} $in -o $out\n"
    (tmp_path / "build.ninja").write_text(f"{rule}build k.so: nvcc {KERNEL}\n")
    run("ninja", cwd=tmp_path)
    code, out = outcome("ninja", arch="8.0")
    assert (code, "Examined: the earlier k.so" in out) == (1, True)
    assert outcome("ninja", arch="9.0")[0] == 0


def test_an_object_file_is_examined_where_there_is_no_library(outcome):
    code, out = outcome(f"{NVCC} -arch=sm_90 -c {KERNEL}")
    assert (code, "[missing-arch] kernel.o" in out) == (1, True)


def test_a_pure_wheel_of_a_project_that_declares_gpu_code_fails(outcome, project):
    name = re.search(r'name = "(.*)"', project.read_text())[1].replace("-", "_")
    code, out = outcome(wheel(name), cwd=project.parent)
    assert (code, "[no-device-code]" in out) == (1, True)


@pytest.mark.parametrize(
    ("command", "may_reuse", "builds_package", "installs"),
    [
        ("true", False, False, ""),
        ("cmake -B build -G Ninja", False, False, ""),
        ("sh -c 'cd src && ./configure; A=1 $CXX -c a.cpp'", False, False, ""),
        ("sh -ec 'cmake -B build && cmake --build build'", True, False, ""),
        ("./build.sh", True, False, ""),
        ("python -m pip wheel demo", False, True, ""),
        ("pip install -e .", True, True, "-e ."),
        ("python -m build --sdist", True, False, ""),
        ("env A=1 venv/bin/pip3 -v install demo==1", False, True, "demo==1"),
        ("pip install --dry-run demo", False, False, ""),
        ("uv sync", True, True, "."),
    ],
)
def test_what_a_command_should_leave_behind(command, may_reuse, builds_package, installs):
    line = CommandLine(shlex.split(command))
    assert (line.may_reuse_results, line.builds_package) == (may_reuse, builds_package)
    assert line.install_arguments == installs.split()


def test_no_value_from_the_environment_is_printed(outcome, project):
    switches = 'INDEX = { expand = "$PRIVATE/simple" }, KEY = "none", COPY = { expand = "$KEY" }'
    edit(project, 'TINY_CUDA = "1"', f'TINY_CUDA = "1", {switches}')
    env = {"PRIVATE": "SECRET1", "KEY": "SECRET2"}
    code, out = outcome("echo $INDEX $KEY $COPY > seen.txt", cwd=project.parent, env=env)
    assert project.with_name("seen.txt").read_text() == "SECRET1/simple SECRET2 SECRET2\n"
    assert (code, "SECRET" in out) == (0, False)
    assert "TINY_CUDA=1 INDEX=$PRIVATE/simple KEY=$KEY COPY=$KEY" in out
    result = recipe_gen("exec", "--", "KEY=SECRET", "true", cwd=project.parent, check=False)
    assert (result.returncode, "SECRET" in result.stdout) == (2, False)
