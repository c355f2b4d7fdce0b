"""op_builder with the real ninja, compiler and nvcc, on sources small enough to be quick."""

import json
import os
import shlex
import shutil
import sys
import sysconfig

import pytest

from op_builder.build import build
from op_builder.errors import BuildError
from op_builder.sources import HOPPER, Source
from recipe_gen.runtime.gpucode.fatbin import fatbins
from support import HOSTILE, run

KERNELS = [Source("shared/cpu.cpp", "shared/gpu.cu")]
CUDA = {"DSOPS_BACKEND": "cuda", "TORCH_CUDA_ARCH_LIST": "8.0"}
SOURCES = {
    "shared/value.h": '#ifndef NOTE\n#define NOTE "plain"\n#endif\n'
    '#define EXPORT [[gnu::visibility("default")]]\n',
    "shared/cpu.cpp": '#include "shared/value.h"\nEXPORT const char* note = NOTE;\n',
    "shared/gpu.cu": "__global__ void kernel() {}\n",
    HOPPER: "__global__ void hopper_kernel() {}\n",
    "api/args.cpp": "",
    "api/run.cpp": "",
    "api/shim.cpp": "",
}


@pytest.fixture
def csrc(tmp_path):
    folder = tmp_path / "my $ource: it's here"
    for name, text in SOURCES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def make(tmp_path, csrc):
    def call(**env):
        base = {k: v for k, v in os.environ.items() if k not in CUDA}
        files = build(tmp_path / "build $dir", base | env, KERNELS, csrc)
        return {file.name.partition(".")[0]: file for file in files}

    return call


def test_the_default_is_the_cpu_even_with_nvcc_and_archs_at_hand(make):
    assert list(make(TORCH_CUDA_ARCH_LIST="9.0")) == ["_build", "libdsops_cpu", "_cpu"]


def test_cuda_modules_hold_exactly_the_asked_archs_and_no_cuda_library(make):
    files = make(DSOPS_BACKEND="CUDA", TORCH_CUDA_ARCH_LIST="10.0+PTX 9.0a,7.5")
    only_hopper, portable = fatbins(files["libdsops_cuda"])
    assert (only_hopper, portable) == ({"sm_90a"}, {"sm_75", "sm_90a", "sm_100", "compute_100"})
    assert json.loads(files["_build"].read_text())["archs"] == ["7.5", "9.0a", "10.0+PTX"]
    dynamic = run(
        os.environ.get("READELF", "readelf"), "-d", "--dyn-syms", "-W", files["libdsops_cuda"]
    )
    assert "libc.so" in dynamic.stdout
    assert "cuda" not in dynamic.stdout.replace("libdsops_cuda", "")


def test_a_header_change_rebuilds_its_users_and_nothing_else(make, csrc, capsys):
    make(MAX_JOBS="8")
    assert capsys.readouterr().out.count("shared/cpu.cpp.o") == 1
    make()
    assert "no work to do" in capsys.readouterr().out
    (csrc / "shared/value.h").write_text(SOURCES["shared/value.h"].replace("plain", "changed"))
    assert b"changed" in make()["libdsops_cpu"].read_bytes()
    assert "api/" not in capsys.readouterr().out


def test_flags_reach_the_compiler_and_linker_as_typed(make):
    define = shlex.quote(f"-DNOTE={json.dumps(HOSTILE, ensure_ascii=False)}")
    module = make(CXXFLAGS=define, LDFLAGS="'-Wl,-rpath,$ORIGIN/a b'")["libdsops_cpu"].read_bytes()
    assert HOSTILE.encode() in module
    assert b"$ORIGIN/a b" in module


def test_host_and_cuda_flags_reach_nvcc(make, csrc):
    (csrc / "shared/gpu.cu").write_text(
        "static_assert(FOR_HOST + FOR_NVCC == 3);\n__global__ void k() {}"
    )
    assert "libdsops_cuda" in make(**CUDA, CXXFLAGS="-Wp,-DFOR_HOST=1", CUDAFLAGS="-DFOR_NVCC=2")


def test_an_installed_library_leaves_only_the_shims_to_build(make, tmp_path, capsys):
    prefix = tmp_path / "it's a, $prefix"
    with pytest.raises(BuildError, match=r"has no share/dsops/build\.json"):
        make(DSOPS_LIBRARY_PREFIX=str(prefix))
    record = make(**CUDA)["_build"]
    shutil.move(record.parent, prefix)
    (prefix / "share/dsops").mkdir(parents=True)
    shutil.copy(prefix / record.name, prefix / "share/dsops/build.json")
    capsys.readouterr()

    files = make(DSOPS_LIBRARY_PREFIX=str(prefix), CUDACXX="no-nvcc")
    assert list(files) == ["_build", "_cpu", "_cuda"]
    assert capsys.readouterr().out.count("Compiling") == 2
    assert json.loads(files["_build"].read_text())["archs"] == ["8.0"]
    assert f"{prefix}/lib".encode() in files["_cuda"].read_bytes()
    with pytest.raises(
        BuildError, match=r"DSOPS_BACKEND is cpu, and the libdsops in .* is for cuda"
    ):
        make(DSOPS_LIBRARY_PREFIX=str(prefix), DSOPS_BACKEND="cpu")


@pytest.mark.parametrize("variable", ["CXX", "DSOPS_COMPILER_LAUNCHER"])
def test_ccache_serves_a_second_clean_build(make, tmp_path, variable):
    value = f"ccache {os.environ.get('CXX', 'c++')}" if variable == "CXX" else "ccache"
    env = {**CUDA, variable: value, "CCACHE_DIR": str(tmp_path / "cache")}
    shutil.rmtree(make(**env)["_build"].parent)
    run("ccache", "--zero-stats", env=env)
    make(**env)
    stats = dict(
        line.split() for line in run("ccache", "--print-stats", env=env).stdout.splitlines()
    )
    assert (
        stats["cache_miss"],
        int(stats["direct_cache_hit"]) + int(stats["preprocessed_cache_hit"]),
    ) == ("0", 8)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"DSOPS_BACKEND": "cuda"}, "needs the GPU archs"),
        ({**CUDA, "TORCH_CUDA_ARCH_LIST": " ; "}, "needs the GPU archs"),
        ({**CUDA, "TORCH_CUDA_ARCH_LIST": "native"}, "holds 'native'"),
        ({**CUDA, "TORCH_CUDA_ARCH_LIST": "2.0"}, "Unsupported gpu architecture 'compute_20'"),
        ({**CUDA, "NVCC_APPEND_FLAGS": "-arch=native"}, "NVCC_APPEND_FLAGS holds -arch=native"),
        ({"DSOPS_BACKEND": "gpu"}, "expected cpu, cuda or rocm"),
        ({"DSOPS_BACKEND": "rocm", "AMDGPU_TARGETS": " ; "}, "rocm needs the GPU archs"),
        ({"DSOPS_BACKEND": "rocm", "PYTORCH_ROCM_ARCH": "native"}, "ROCM_ARCH holds 'native'"),
        ({"CXXFLAGS": "-O2 -march=native"}, "CXXFLAGS holds -march=native"),
        ({"CXXFLAGS": "'-DA"}, "not a list of shell words"),
        ({"CXXFLAGS": "'-DA=\n'"}, "line break"),
        ({"MAX_JOBS": "0"}, "MAX_JOBS is '0'"),
    ],
)
def test_bad_settings(make, env, message):
    with pytest.raises(BuildError, match=message):
        make(**env)


def test_all_that_is_missing_is_named_before_anything_compiles(make, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pybind11", None)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(BuildError) as caught:
        make(**CUDA, PATH="", CUDA_HOME=str(tmp_path), CXX="g++")
    named = [line.split()[0] for line in str(caught.value).splitlines()]
    assert named == ["g++", "ninja", "Python.h", "pybind11", "nvcc"]
    assert not (tmp_path / "build $dir").exists()


@pytest.mark.parametrize("source", ["shared/cpu.cpp", "shared/gpu.cu"])
def test_a_failed_compile_ends_with_the_first_real_error(make, csrc, source):
    broken = "#warning harmless\nint a = first_mistake;\n" + "\nint b = later_mistake;" * 20
    (csrc / source).write_text(broken)
    with pytest.raises(BuildError) as caught:
        make(**CUDA)
    heading, error, *context = str(caught.value).splitlines()
    assert heading.endswith(f"{source}.o failed:")
    assert "first_mistake" in error
    assert len(context) <= 3
