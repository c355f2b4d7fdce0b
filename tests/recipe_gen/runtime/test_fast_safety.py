"""`exec --fast` takes a shortcut only where it is known to be safe."""

import os
import shutil
import sysconfig
from pathlib import Path

import pybind11
import pytest
from torch.utils.cpp_extension import include_paths

from lean_headers import install_python, install_torch, write_files
from recipe_gen.runtime.cmdline import calls
from recipe_gen.runtime.fast import cgroups, origins, safe_flags, safe_text
from recipe_gen.runtime.fast.origins import PROJECT, PYTHON, SYSTEM, TORCH
from recipe_gen.runtime.fast.safe_flags import NotKnownSafe
from support import recipe_gen, run


def test_only_an_installed_librarys_headers_are_the_librarys(tmp_path):
    torch = install_torch(tmp_path / "torch", {})
    python = install_python(tmp_path / "python", "")
    expected = {
        "torch/include/ATen/core/Tensor.h": TORCH,
        "torch/include/pybind11/cast.h": PYTHON,
        "torch/include/installed/own.h": PROJECT,
        "torch/include/ATen/../../../project/own.h": PROJECT,
        "python/include/python3.12/cpython/object.h": PYTHON,
        "python/include/python3.12/package/own.h": PROJECT,
        "project/pybind11/pybind11.h": PROJECT,
        "project/ATen/ATen.h": PROJECT,
        "project/c10/macros/Macros.h": PROJECT,
        "project/Python.h": PROJECT,
        "system/vector": SYSTEM,
    }
    write_files(tmp_path, dict.fromkeys(expected, ""))
    (torch / "ATen/link.h").symlink_to(tmp_path / "project/own.h")
    expected["torch/include/ATen/link.h"] = PROJECT
    folders = origins.library_folders([tmp_path / "system"], [torch, python, tmp_path / "project"])
    assert {name: origins.origin_of(f"{tmp_path}/{name}", folders) for name in expected} == expected


def test_the_real_torch_python_and_pybind11_are_recognized():
    roots = [*include_paths(), sysconfig.get_path("include"), pybind11.get_include()]
    folders = origins.library_folders([], roots)
    for name, origin in (("ATen/ATen.h", TORCH), ("Python.h", PYTHON), ("pybind11/stl.h", PYTHON)):
        files = [f"{root}/{name}" for root in roots if Path(root, name).exists()]
        assert {origins.origin_of(file, folders) for file in files} == {origin}


def test_the_projects_headers_stay_whole_and_keep_their_paths(fast, tmp_path):
    library = "template <class> struct Scale { enum { value = 1 }; }; inline int hits;"
    torch = install_torch(tmp_path / "torch", {"ATen/all.h": library + "\n#include <hook.h>\n"})
    files = {
        "setup.py": "",
        "pybind11/own.h": "template <> struct Scale<float> { enum { value = 222 }; };",
        "hook.h": "Scale<int> unnamed(); int counted = ++hits; const char* file = __FILE__;",
        "local.h": "int local = 5;\n#pragma omp threadprivate(local)\n",
        "main.cpp": """#include <ATen/all.h>
            #include "pybind11/own.h"
            #include "local.h"
            #include <cstdio>
            int main() {
              #pragma omp parallel num_threads(2)
              #pragma omp atomic
              ++local;
              printf("%d %d %d %s", Scale<float>::value, hits, local, file);
            }""",
    }
    project = write_files(tmp_path / "project", files)
    build = f"c++ -fopenmp -I{torch} -I{project} -c main.cpp -o main.o && c++ -fopenmp main.o"
    assert "AS WRITTEN" not in fast("sh", "-c", build, cwd=project)
    assert run(project / "a.out").stdout == f"222 1 6 {project}/hook.h"


@pytest.mark.parametrize(
    "flag",
    [
        *(
            "-finput-charset=latin1",
            "-fprofile-use",
            "-fplugin=x",
            "-specs=x",
            "-B /usr/bin",
            "-g3",
        ),
        *("-Wa,x.s", "-Wp,-C", "-fdirectives-only", "-march=native", "-flto", "-fof-next-year"),
    ],
)
def test_a_flag_of_gccs_that_is_not_listed_is_refused(flag):
    with pytest.raises(NotKnownSafe, match=flag):
        safe_flags.gcc_compile_flags(calls.parse(["-O2", *flag.split()], is_nvcc=False))


@pytest.mark.parametrize("flag", ["-Xptxas=-v,-optf=x", "-Xcicc=-O1", "--keep", "-ldir=x", "--new"])
def test_a_flag_of_nvccs_that_is_not_listed_is_refused(flag):
    with pytest.raises(NotKnownSafe, match=flag):
        safe_flags.check_nvcc_flags(calls.parse(["--use_fast_math", flag], is_nvcc=True))


def test_this_environments_usual_flags_are_listed():
    usual = [os.environ.get(name, "") for name in ("CXXFLAGS", "CPPFLAGS", "DEBUG_CXXFLAGS")]
    words = " ".join([*usual, sysconfig.get_config_var("OPT"), "-fPIC"]).split()
    assert "-fPIC" in safe_flags.gcc_compile_flags(calls.parse(words, is_nvcc=False))
    safe_flags.check_environment(os.environ)


@pytest.mark.parametrize(
    "code",
    [
        r'asm(".inc" "bin \"f\"");',
        'void f() { __asm__ __volatile__(\n# 3 "a.h"\n"nop; x: .Include \\"f\\"" : : ); }',
        r'asm("\056incbin \"f\"");',
        'asm(R"(.incbin "f")");',
        r'asm(".macro m d\n.\\d \"f\"\n.endm");',
        r'int x __attribute__((section(".a\n.incbin \"f\"\n#")));',
    ],
)
def test_assembly_that_could_read_a_file_is_refused(code):
    with pytest.raises(NotKnownSafe):
        safe_text.check_assembly(code)


def test_what_the_compiler_reads_besides_the_text_is_never_stale(fast, tmp_path):
    files = {
        "included.cpp": f'asm(".include \\"{tmp_path}/data.s\\"");',
        "precompiled.cpp": '#include "header.h"',
        "header.h": 'const char* text = "precompiled";',
        "latin.cpp": 'const char* text = "café";',
        "variable.cpp": "int x;",
    }
    write_files(tmp_path, files)
    (tmp_path / "latin.cpp").write_text(files["latin.cpp"], encoding="latin-1")
    run("c++", "-x", "c++-header", "header.h", cwd=tmp_path)
    write_files(tmp_path, {"header.h": 'const char* text = "edited later";'})
    build = """for word in first second; do
          echo ".ascii \\"$word\\"" > data.s; c++ -c included.cpp -o included.o
        done
        c++ -c precompiled.cpp -o precompiled.o
        c++ -finput-charset=latin1 -c latin.cpp -o latin.o
        DEPENDENCIES_OUTPUT=variable.d c++ -c variable.cpp -o variable.o"""
    output = fast("sh", "-ec", build)
    assert b"second" in (tmp_path / "included.o").read_bytes()
    assert b"precompiled\0" in (tmp_path / "precompiled.o").read_bytes()
    assert "café\0".encode() in (tmp_path / "latin.o").read_bytes()
    assert (tmp_path / "variable.d").read_text().startswith("variable.o: variable.cpp")
    assert "AS WRITTEN: latin.cpp (-finput-charset=latin1 is not known to be safe)" in output


def test_a_script_in_the_assemblers_place_runs_every_time(fast, tmp_path):
    script = f'#!/bin/sh\necho >> {tmp_path}/runs\nexec {shutil.which("as")} "$@"\n'
    write_files(tmp_path, {"bin/as": script, "a.cpp": "int x;"})
    (tmp_path / "bin/as").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:/usr/bin:{os.environ['PATH']}"}
    fast("sh", "-ec", "c++ -c a.cpp -o a.o; rm a.o; c++ -c a.cpp -o a.o", env=env)
    assert (tmp_path / "runs").read_text() == "\n\n"


def test_a_long_tmpdir_leaves_the_cache_on(fast, tmp_path):
    (long := tmp_path / ("workspace" * 14)).mkdir()
    write_files(tmp_path, {"a.cpp": "int x;"})
    build = "c++ -c a.cpp -o a.o; rm a.o; c++ -c a.cpp -o a.o"
    output = fast("sh", "-ec", build, env={"TMPDIR": str(long)})
    assert "1 of 2 compiler passes came from sccache" in output


def test_a_using_declaration_of_std_ranges_needs_no_retry(fast, tmp_path):
    """gcc 12's <algorithm> has `using ranges::get`, whose overloads are all for unused classes."""
    torch = install_torch(tmp_path / "torch", {"ATen/all.h": "#include <ranges>\n#include <tuple>"})
    source = "#include <ATen/all.h>\nint f(std::tuple<int> x) { return std::get<0>(x); }"
    project = write_files(tmp_path / "project", {"a.cpp": source})
    output = fast("c++", "-std=c++20", f"-I{torch}", "-c", "a.cpp", "-o", "a.o", cwd=project)
    assert "lean headers left" in output
    assert "LEAN" not in output


GIB = 2**30
CGROUPS = {
    "v2, an ancestor's limits": (
        "0::/job/step",
        "1 0 0:1 / {0} rw - cgroup2 cgroup2 rw",
        {
            "job/cpu.max": "50000 100000",
            "job/memory.max": "max",
            "job/memory.high": 3 * GIB,
            "job/memory.current": 2 * GIB,
            "job/memory.stat": f"inactive_file {GIB}\nactive_file 0",
            "job/step/cpu.max": "max 100000",
        },
    ),
    "v1, mounted from a container's group": (
        "2:cpu,cpuacct:/docker/id/step\n1:memory:/docker/id/step",
        "1 0 0:1 /docker/id {0}/c rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 /docker/id {0}/m rw - cgroup cgroup rw,memory",
        {
            "c/cpu.cfs_quota_us": -1,
            "c/cpu.cfs_period_us": 100000,
            "c/step/cpu.cfs_quota_us": 100000,
            "c/step/cpu.cfs_period_us": 100000,
            "m/memory.limit_in_bytes": 2**63 - 4096,
            "m/memory.usage_in_bytes": GIB,
            "m/memory.stat": f"hierarchical_memory_limit {3 * GIB}",
        },
    ),
}


@pytest.mark.parametrize("name", CGROUPS)
def test_the_scheduler_keeps_within_the_cgroups_limits(tmp_path, name):
    membership, mounts, limits = CGROUPS[name]
    write_files(tmp_path / "sys", {file: f"{value}\n" for file, value in limits.items()})
    files = {"self/cgroup": membership, "self/mountinfo": mounts.format(tmp_path / "sys")}
    proc = write_files(tmp_path / "proc", {**files, "meminfo": "MemAvailable: 64000000 kB"})
    assert (cgroups.cores(proc), cgroups.free_memory(proc)) == (1, 2 * GIB)


def test_a_compiler_with_a_target_in_its_name_is_wrapped(forced, tmp_path):
    write_files(tmp_path, {"a.c": "int x;"})
    (tmp_path / "x86_64-vendor-linux-gnu-gcc").symlink_to(shutil.which("gcc"))
    command = ("x86_64-vendor-linux-gnu-gcc", "-march=native", "-c", "a.c")
    output = forced(*command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "dropped -march=native" in output


def test_native_code_from_an_unwrapped_compiler_fails_the_build(tmp_path):
    os.mkfifo(tmp_path / "pipe.h")  # which holds the compiler until it has been seen
    write_files(tmp_path, {"a.c": '#include "pipe.h"'})
    build = f"(exec 3> pipe.h; sleep 2) & {shutil.which('gcc')} -march=native -c a.c"
    result = recipe_gen("exec", "--arch", "8.0", "--", "sh", "-c", build, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert "-march=native" in result.stdout.partition("error:")[2]
