"""`exec --fast`: the cache, the jobs and the report, with the real compilers and sccache."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pybind11
import pytest

from benchmarks.builds import same
from lean_headers import install_torch
from recipe_gen.runtime.archs import parse
from recipe_gen.runtime.fast import report
from recipe_gen.runtime.gpucode.fatbin import fatbins
from support import ROOT, TINY, edit, render, run, run_in, runtime_command


def cache_hits(output):
    """How many compiler passes came from the cache, and how many there were."""
    return tuple(map(int, re.search(r"(\d+) of (\d+) compiler passes came", output).groups()))


def write(folder, **files):
    """The keyword a_cpp stands for the file a.cpp."""
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    return folder


def test_a_new_work_folder_hits_the_cache_and_a_changed_header_does_not(fast, tmp_path):
    kernel = '#include "n.h"\n#include <cassert>\n__global__ void k(int* x) { assert(x); *x = N; }'
    flags = "-g -lineinfo -MD -MF k.d -c"
    for name, number, expected in (("a", 1, (0, 6)), ("b c", 1, (6, 6)), ("d", 2, (0, 6))):
        folder = write(tmp_path / name, k_cu=kernel, n_h=f"#define N {number}", setup_py="")
        output = fast("nvcc", *flags.split(), folder / "k.cu", "-o", "k.o", cwd=folder)
        assert cache_hits(output) == expected
        assert fatbins(folder / "k.o") == [{"sm_80", "sm_100", "compute_100"}]
        assert f"{folder}/n.h".replace(" ", "\\ ") in (folder / "k.d").read_text()
    first, second, third = (tmp_path / name / "k.o" for name in ("a", "b c", "d"))
    assert first.read_bytes() == second.read_bytes()
    assert same.kernels(first) != same.kernels(third)


def test_a_file_that_asks_for_its_path_gets_it_and_is_cached_in_place(fast, tmp_path):
    write(tmp_path, k_cu="const char* file = __FILE__; __global__ void k(int* x) { *x = 1; }")
    build = f"for n in 1 2; do rm -f k.o; nvcc -c {tmp_path}/k.cu -o k.o; done"
    assert cache_hits(fast("sh", "-ec", build, arch="9.0")) == (4, 8)
    assert f"{tmp_path}/k.cu\0".encode() in (tmp_path / "k.o").read_bytes()


@pytest.mark.slow
def test_a_project_that_finds_sccache_itself_is_still_forced(fast, tmp_path):
    script = "project('k', 'cuda')\nshared_library('k', 'k.cu')\n"
    write(tmp_path, k_cu="__global__ void k(int* x) { *x = 1; }", meson_build=script)
    env = {"LDFLAGS": "-Wl,-soname,named"}
    output = fast(
        "sh", "-ec", "sccache --version; meson setup b; ninja -v -C b", arch="8.0", env=env
    )
    assert "sccache nvcc" in output
    assert "-Wl -> -Xlinker" in output
    assert cache_hits(output)[1]
    assert fatbins(tmp_path / "b/libk.so.p/k.cu.o") == [{"sm_80", "compute_80"}]


def test_a_path_that_the_project_defines_stays_as_it_is(fast, tmp_path):
    write(tmp_path, a_cpp="const char* data = DATA;", setup_py="")
    fast("c++", f'-DDATA="{tmp_path}/data"', "-c", "a.cpp", "-o", "a.o")
    assert f"{tmp_path}/data".encode() in (tmp_path / "a.o").read_bytes()


def test_relocatable_code_links_and_odd_calls_run_as_written(fast, tmp_path):
    write(
        tmp_path,
        a_cu="__device__ int f(); __global__ void k(int* x) { *x = f(); }",
        b_cu="__device__ int f() { return 1; }",
        c_cpp='asm(".incbin \\"blob\\"");',
        d_cpp="int d() { return 1; }",
        blob="the blob",
    )
    build = """for f in a b; do nvcc -Xcompiler -fPIC -dc $f.cu -o $f.o; done
        nvcc -shared a.o b.o -o ab.so; c++ -c c.cpp -o c.o; c++ --coverage -c d.cpp -o d.o"""
    assert "no unexplained gap" in fast("sh", "-ec", build, arch="9.0")
    assert b"the blob" in (tmp_path / "c.o").read_bytes()
    assert (tmp_path / "d.gcno").exists()


def test_an_error_is_shown_once_and_a_missing_sccache_is_reported(fast, tmp_path):
    write(tmp_path, a_cpp="int f() { return missing; }", setup_py="")
    tools = write(tmp_path / "bin")
    for name in ("c++", "as", "sh", "nvcc"):
        (tools / name).symlink_to(shutil.which(name))
    command = ("c++", "-c", tmp_path / "a.cpp", "-o", "a.o")
    output = fast(*command, env={"PATH": str(tools)}, check=False)
    assert "sccache is not on PATH, so nothing is cached" in output
    assert output.count(f"{tmp_path}/a.cpp:1:18: error") == 1


BOUND = """
#include <pybind11/pybind11.h>
template <class T> __global__ void twice(T* x) { *x *= 2; }
int python_minor(bool launches) {
  if (launches) twice<float><<<1, 1>>>(nullptr);
  return 0;
}
PYBIND11_MODULE(bound, m) { m.def("minor", [] { return python_minor(false) + PY_MINOR_VERSION; }); }
"""


@pytest.mark.slow
def test_two_pythons_share_the_device_passes_and_not_the_host_pass(fast, tmp_path):
    ask = "import sys, sysconfig; print(sys.executable, sysconfig.get_path('include'))"
    pythons = [run(sys.executable, "-c", ask), run_in("oldest", "python", "-c", ask)]
    headers = tmp_path / "include"
    shutil.copytree(Path(pybind11.get_include(), "pybind11"), headers / "pybind11")
    (tmp_path / "share/cmake/pybind11").mkdir(parents=True)  # as an installed one has
    for index, (python, include) in enumerate(answer.stdout.split() for answer in pythons):
        folder = write(tmp_path / f"work{index}", bound_cu=BOUND, setup_py="")
        build = f"nvcc -I{headers} -I{include} -Xcompiler -fPIC -c bound.cu -o bound.o"
        output = fast("sh", "-c", f"{build} && nvcc -shared bound.o -o bound.so", cwd=folder)
        assert cache_hits(output) == (4 * index, 6)  # cicc and ptxas, for two archs
        call = "import bound, sys; assert bound.minor() == sys.version_info.minor"
        run(python, "-c", call, cwd=folder)
    assert same.kernels(tmp_path / "work0/bound.so") == same.kernels(tmp_path / "work1/bound.so")


def test_a_kernel_that_only_the_bindings_instantiate_is_built(fast, tmp_path):
    """The template is a library's, so only the check on the host's stubs can know."""
    vendor = "template <class T> __global__ void k(T*) {} template <class T> void go() "
    root = install_torch(tmp_path / "torch", {"ATen/go.h": vendor + "{ k<T><<<1, 1>>>(nullptr); }"})
    source = "#include <Python.h>\n#include <ATen/go.h>\nPyObject* bound() { go<int>(); return 0; }"
    folder = write(tmp_path / "project", a_cu=source, setup_py="")
    include = f"-I{sysconfig.get_path('include')}"
    fast("nvcc", include, f"-I{root}", "-c", "a.cu", "-o", "a.o", cwd=folder)
    assert len(same.kernels(folder / "a.o")) == 2


SETUP = """
from setuptools import Extension, setup
from setuptools.errors import CompileError
from setuptools.command.build_ext import build_ext

class Build(build_ext):
    def get_ext_filename(self, name):
        return f"lib{name}.so"
    def run(self):
        try:
            super().run()
        except CompileError:
            print("setup.py caught it")

linked = {"libraries": ["base"], "library_dirs": ["out"]}
extensions = [Extension("base", ["base.cpp", "same.cpp"])]
extensions += [Extension("user", ["user.cpp", "same.cpp"], **linked)]
setup(name="x", ext_modules=extensions, cmdclass={"build_ext": Build})
"""
# Each waits in the preprocessor until the other has begun, which a serial build would not survive.
MEETING = '#include "{0}.pipe"\nint {0}() {{ return 1; }}'


def test_a_serial_build_runs_in_parallel_links_in_order_and_compiles_a_source_once(fast, tmp_path):
    sources = {f"{name}_cpp": MEETING.format(name) for name in ("base", "user")}
    write(tmp_path, setup_py=SETUP, same_cpp="int same() { return 2; }", **sources)
    for name in ("base", "user"):
        os.mkfifo(tmp_path / f"{name}.pipe")
    command = (sys.executable, "setup.py", "build_ext", "-b", "out")
    meet = ["timeout", "60", "sh", "-c", "exec 3> user.pipe 4> base.pipe"]
    with subprocess.Popen(meet, cwd=tmp_path):
        output = fast(*command, env={"MAX_JOBS": "2"}, timeout=60)
    assert "1 files were copies of others" in output
    assert re.search(r"Fast build: \d of 4 files done, about \d+ s left", output)
    assert (tmp_path / "out/libuser.so").exists()

    write(tmp_path, base_cpp="error", user_cpp="")
    assert "setup.py caught it" in fast(*command, "--force")


def test_setup_py_can_catch_a_compile_error_in_a_parallel_build(forced, tmp_path):
    write(tmp_path, setup_py=SETUP, base_cpp="error", user_cpp="error", same_cpp="")
    assert "setup.py caught it" in forced(sys.executable, "setup.py", "build_ext", "-j2")


def test_the_half_guards_are_dropped_only_for_the_file_that_they_break(fast, tmp_path):
    source = "#include <cuda_fp16.h>\n__global__ void k(__half* x) { %s }"
    guarded = '\n#ifdef __CUDA_NO_HALF_OPERATORS__\nconst char* guards = "guards kept";\n#endif'
    write(tmp_path, a_cu=source % "*x = *x + *x;", b_cu=source % "*x = __hadd(*x, *x);" + guarded)
    build = "for f in a b; do nvcc -D__CUDA_NO_HALF_OPERATORS__ -c $f.cu -o $f.o; done"
    assert "1 x dropped -D__CUDA_NO_HALF*" in fast("sh", "-ec", build, arch="9.0")
    assert b"guards kept" in (tmp_path / "b.o").read_bytes()


SLOW = "constexpr int f(int n) { int s = 0; for (int i = 0; i < n; ++i) s ^= i; return s; }\n"
SLOW += "".join(f"constexpr int x{n} = f({200_000 + n});\n" for n in range(10))


def compilers_at_work_in(folder):
    """The process ids of each cc1plus that is past preprocessing."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes().split(b"\0")
            is_in_folder = (process / "cwd").resolve().is_relative_to(folder)
            if is_in_folder and words[0].endswith(b"cc1plus") and b"-E" not in words:
                pids.append(int(process.name))
    return pids


def test_a_killed_compiler_runs_again(tmp_path, fast_env):
    write(tmp_path, a_cpp=SLOW)
    command = [sys.executable, "-m", "recipe_gen", "exec", "--fast", "--", "c++", "-c", "a.cpp"]
    options = {"cwd": tmp_path, "env": {**os.environ, **fast_env, "PYTHONPATH": str(ROOT)}}
    with subprocess.Popen([*command, "-o", "a.o"], stderr=subprocess.PIPE, **options) as build:
        compilers = []
        while not compilers and build.poll() is None:
            time.sleep(0.02)
            compilers = compilers_at_work_in(fast_env["TMPDIR"])
        os.kill(compilers[0], signal.SIGKILL)
        assert b"1 x ran a compiler again, alone" in build.stderr.read()
    assert (build.returncode, (tmp_path / "a.o").exists()) == (0, True)


@pytest.fixture
def capped():
    """A command prefix that runs under 7 GB, in a cgroup below ours."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    kind, path = max((kind, path) for _, kind, path in rows if kind in ("memory", ""))
    group = Path("/sys/fs/cgroup", kind, path.lstrip("/"), f"capped-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"no cgroup can be made: {error}")
    try:
        (group / ("memory.limit_in_bytes" if kind else "memory.max")).write_text(str(7 * 10**9))
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        group.rmdir()


@pytest.mark.slow
@pytest.mark.parametrize("first", ["large", "small"])
def test_files_of_3_gb_build_with_8_jobs_under_7_gb(capped, fast_env, tmp_path, first):
    """After a small first file, too many are let in, and the killed ones must run again."""
    large = "struct A { char a[1 << 20]; constexpr A(int n) : a() { for (auto& x : a) x = n++; } };"
    large += "".join(f"\nconstexpr A a{n}({n});" for n in range(6))
    write(tmp_path, small_cpp="int x;", **{f"f{n}_cpp": f"{large} int f{n};" for n in range(8)})
    call = "c++ -fconstexpr-loop-limit=9999999 -fconstexpr-ops-limit=999999999 -c {0}.cpp -o {0}.o"
    build = f"seq 0 7 | xargs -P 8 -I N {call.format('fN')}"
    if first == "small":
        build = f"{call.format('small')}; sleep 1; {build}"
    command = [*capped, sys.executable, "-m", "recipe_gen", "exec", "--fast", "--", "sh", "-ec"]
    env = {**fast_env, "MAX_JOBS": "8", "PYTHONPATH": str(ROOT)}
    output = run(*command, build, cwd=tmp_path, env=env).stdout
    print(output)
    assert float(re.search(r"Peak memory: ([\d.]+) GB in one", output)[1]) >= 2.8
    assert len(list(tmp_path.glob("f?.o"))) == 8


@pytest.mark.parametrize(
    ("archs", "expected"),
    [
        ("7.5 8.0 8.6 8.9 9.0 10.0 12.0+PTX", "7.5 8.0 9.0 10.0 12.0+PTX"),
        ("8.0 8.7 9.0 9.0a 12.0 12.1+PTX", "8.0 8.7 9.0 9.0a 12.0+PTX"),
    ],
)
def test_the_smallest_arch_list_serves_the_same_gpus(archs, expected):
    assert report.smallest_arch_list(parse(archs)) == parse(expected)


def test_a_recipe_carries_the_fast_part_only_if_its_manifest_asks(project):
    recipe, flags = project.with_name("recipe"), ("--cuda", "13.0", "--arch", "9.0")
    edit(project, "[matrix]", '[forcing]\nparts = ["compilers", "parallel"]\n[matrix]')
    render(project, *flags)
    assert "sccache" not in (recipe / "meta.yaml").read_text()
    assert not (recipe / "recipe_gen_runtime/fast").exists()
    edit(project, '"compilers", "parallel"', '"fast"')
    render(project, *flags)
    assert "- sccache  # [linux]" in (recipe / "meta.yaml").read_text()
    command = [*runtime_command(recipe, "force"), "13.0", "nvcc", "-c", TINY / "kernel.cu"]
    env = {"SCCACHE_DIR": str(project.with_name("cache")), "PYTHONPATH": ""}
    assert cache_hits(run(*command, "-o", project.with_name("k.o"), env=env).stdout)[1] > 2


@pytest.mark.slow
def test_a_recipes_forced_toolchain_runs_on_python_3_8(project, tmp_path):
    manager = shutil.which("micromamba") or shutil.which("mamba")
    where = ("-p", tmp_path / "env", "--override-channels", "-c", "conda-forge")
    run(manager, "create", "-qy", *where, "python=3.8", "setuptools")
    python = tmp_path / "env/bin/python"
    edit(project, "[matrix]", '[forcing]\nparts = ["gpu-probes", "fast"]\n[matrix]')
    render(project, "--cuda", "13.0", "--arch", "9.0")
    sources = {f"{n}_cpp": f"#include <Python.h>\nint {n};" for n in ("base", "user", "same")}
    folder = write(tmp_path / "work", setup_py=SETUP, **sources)
    build = f"{python} setup.py build_ext -b out; nvcc -c {TINY / 'kernel.cu'} -o k.o"
    command = (
        *runtime_command(project.with_name("recipe"), "force", python),
        "13.0",
        "sh",
        "-ec",
        build,
    )
    env = {"SCCACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": ""}
    output = run(*command, cwd=folder, env=env).stdout
    assert "lean headers left" in output
    assert "AS WRITTEN" not in output
    assert (folder / "out/libuser.so").exists()
    assert fatbins(folder / "k.o") == [{"sm_90", "compute_90"}]
