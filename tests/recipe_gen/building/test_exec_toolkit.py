"""The forced toolkit looks like a toolkit, stays, and leaves no trace in what it builds."""

import functools
import os
import signal

import pytest

from recipe_gen.runtime.gpucode.fatbin import fatbins
from support import ROOT, TINY, recipe_gen, run

KERNEL = TINY / "kernel.cu"
ASKS_THE_RUNTIME = """
#include <cuda_runtime.h>
#include <stdio.h>
int main(void) {
  int count = 0, minor = -1;
  struct cudaDeviceProp gpu;
  if (cudaGetDeviceCount(&count) || !count || cudaGetDeviceProperties(&gpu, 0)) return 1;
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0);
  printf("GPU %d.%d", gpu.major, minor);
}
"""
ASKS_THE_DRIVER = """
#include <cuda.h>
#include <stdio.h>
int main(void) {
  int major, minor;
  CUdevice gpu;
  if (cuInit(0) || cuDeviceGet(&gpu, 0)) return 1;
  cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu);
  cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu);
  printf("GPU %d.%d", major, minor);
}
"""


def test_cmake_configures_and_builds_in_two_commands(forced, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.20)\nproject(k CUDA)\nadd_library(k SHARED {KERNEL})\n"
    )
    assert "nothing was examined" in forced("cmake", "-G", "Ninja", "-B", "build", arch="8.0")
    assert "GPU code in 1 native files" in forced("cmake", "--build", "build", arch="8.0")
    assert "no work to do" in forced("cmake", "--build", "build", arch="8.0")


def test_cmakes_old_findcuda_is_forced(forced, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(k CXX)\nfind_package(CUDA REQUIRED)\n"
        f"cuda_add_library(k SHARED {KERNEL} OPTIONS -arch=sm_75)\n"
    )
    forced("sh", "-c", "cmake -G Ninja -B build && cmake --build build", arch="8.0")
    assert fatbins(tmp_path / "build/libk.so") == [{"sm_80", "compute_80"}]


def test_ctrl_c_reaches_the_command_and_leaves_no_traceback(tmp_path):
    script = "trap 'sleep 0.5; echo tidied; exit 7' INT; kill -INT 0; sleep 30"
    command = ("exec", "--arch", "8.0", "--", "sh", "-c", script)
    reset = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    result = recipe_gen(*command, cwd=tmp_path, check=False, process_group=0, preexec_fn=reset)
    assert (result.returncode, "tidied" in result.stdout) == (7, True)
    assert "Traceback" not in result.stdout


def test_the_folder_follows_the_target_and_nothing_else(forced, tmp_path):
    def home(**options):
        return forced("printenv", "CUDA_HOME", **options).splitlines()[1]

    assert home() == home(cwd=TINY, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert home() != home(arch="8.0")


def test_ccache_hits_and_does_not_go_stale(forced, tmp_path):
    env = {"CCACHE_DIR": str(tmp_path / "cache"), "CCACHE_COMPILERCHECK": "%compiler% --version"}
    for arch in ("80", "90", "80"):
        forced("ccache", "nvcc", "-c", KERNEL, "-o", "k.o", arch=arch, env=env)
        assert fatbins(tmp_path / "k.o") == [{f"sm_{arch}", f"compute_{arch}"}]
    counts = dict(map(str.split, run("ccache", "--print-stats", env=env).stdout.splitlines()))
    assert counts["cache_miss"] == "2"


def test_the_toolkit_is_found_from_the_compilers_path(forced):
    script = 'home=$(dirname "$(dirname "$(realpath "$(command -v nvcc)")")"); '
    script += 'ls "$home"/targets/*/include/cuda_runtime.h "$home/bin/ptxas" "$home/nvvm/libdevice"'
    assert "libdevice.10.bc" in forced("sh", "-c", script)


def test_no_path_of_ours_reaches_a_binary(forced, tmp_path):
    (tmp_path / "a.cpp").write_text("#include <vector_types.h>\nfloat4 v; auto *a = AT, *b = BY;\n")
    script = (
        'at=$(echo "$CUDA_HOME"/targets/*); $CXX -g -shared -fPIC a.cpp -o a.so -I"$at/include" '
        '-DAT=\\"$CUDA_HOME\\" -DBY=\\"$CUDACXX\\" -L"$at/lib" -Wl,-rpath,"$at/lib" -lcudart'
    )
    ours = forced("sh", "-c", f"dirname $CUDA_HOME; {script}").splitlines()[1]
    library = (tmp_path / "a.so").read_bytes()
    assert (os.path.isdir(ours), ours.encode() in library) == (True, False)
    assert b"/bin/nvcc\0" in library


@pytest.mark.parametrize(
    ("file", "text", "build"),
    [
        ("ask.cu", ASKS_THE_RUNTIME, "nvcc ask.cu"),
        (
            "ask.c",
            ASKS_THE_RUNTIME,
            "at=$(echo $CUDA_HOME/targets/*); $CC -I$at/include -c ask.c && nvcc ask.o",
        ),
        ("ask.cpp", ASKS_THE_DRIVER, "nvcc ask.cpp -lcuda"),
    ],
    ids=["runtime", "runtime-from-c", "driver"],
)
def test_a_program_that_asks_for_the_gpu_is_answered_during_the_build_only(
    forced, tmp_path, file, text, build
):
    (tmp_path / file).write_text(text)
    assert "GPU 8.6" in forced("sh", "-c", f"{build} && ./a.out", arch="8.0 8.6")
    assert run(tmp_path / "a.out", env={"CUDA_VISIBLE_DEVICES": ""}, check=False).returncode == 1


@pytest.mark.parametrize(("folder", "major"), [("cu13", 13), ("curand", 13), ("curand", 12)])
def test_nvidias_wheels_supply_what_the_toolkit_lacks(forced, tmp_path, folder, major):
    site = tmp_path / "site"
    wheel = site / "nvidia" / folder
    for made in (wheel / "include", wheel / "lib", site / f"nvidia_curand_cu{major}-1.dist-info"):
        made.mkdir(parents=True)
    (wheel / "include/curand.h").write_text('extern "C" int curandGetVersion(int*);\n')
    (wheel / "include/vector_types.h").write_text("#error the toolkit's own comes first\n")
    (tmp_path / "r.c").write_text("int curandGetVersion(int* v) { return 0; }")
    soname = "libcurand.so.10"
    library = ("-shared", f"-Wl,-soname,{soname}", "-o", wheel / "lib" / soname)
    run(os.environ["CC"], tmp_path / "r.c", *library)
    (tmp_path / "k.cu").write_text("#include <curand.h>\nint main() { curandGetVersion(0); }\n")
    output = forced(
        "nvcc", "k.cu", "-lcurand", arch="8.0", env={"PYTHONPATH": f"{ROOT}:{site}"}, check=False
    )
    assert ("From NVIDIA's wheels: libcurand\n" in output) == (major == 13), output
    assert (tmp_path / "a.out").exists() == (major == 13), output
    assert major == 12 or b"links-" not in (tmp_path / "a.out").read_bytes()
