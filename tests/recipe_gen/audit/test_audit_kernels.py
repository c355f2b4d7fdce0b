"""The audit's judgement of kernels, on real binaries and against a real GPU."""

import concurrent.futures
import json
import os
import shutil
import sys

import pytest

import specimens
from recipe_gen.runtime.gpucode import kernels, names
from recipe_gen.runtime.gpucode.kernels import Emptiness
from specimens import FAILS, NATIVE, PTX, SPECIMENS, codes
from support import TINY, run

KERNEL = TINY / "kernel.cu"
QUICK = """
a a-emptied-beside-plain a-ptx-beside-plain-ptx lz4 ptx-nearest-emptied ptx-trap emptied-printf
emptied-everywhere absent absent-elsewhere rdc-older-ptx rdc-linked-for-default rdc-one-dropped
""".split()  # noqa: SIM905


def guarded(head, condition="__CUDA_ARCH__ >= 900"):
    return f"{head} {{\n#if {condition}\n  *x = x[1];\n#endif\n}}\n"


@pytest.fixture
def build(tmp_path):
    def call(text, targets, name="k.so", mode="-shared"):
        (tmp_path / "k.cu").write_text(f"#include <cuda_bf16.h>\n{text}")
        (tmp_path / name).parent.mkdir(exist_ok=True)
        flags = ("-Xcompiler=-fPIC", *codes(targets).split())
        run("nvcc", mode, *flags, "k.cu", "-o", name, cwd=tmp_path)
        return tmp_path / name

    return call


def findings_in(report):
    """Without the RPATH that conda's compilers add."""
    findings = (f for f in report["findings"] if f["rule"] != "bad-rpath")
    return [(f["rule"], f["severity"], *f["names"]) for f in findings]


def verdict(report):
    runs = report["modules"][0]["gpus"]["H100"]["runs"]
    errors = {rule for rule, severity, *_ in findings_in(report) if severity == "error"}
    if runs == "none" or "no-device-link" in errors:
        assert errors - {"ptx-only"}
        return FAILS
    assert errors <= ({"ptx-only"} if runs == PTX else {"missing-arch"})
    assert not errors or runs == PTX or "has to link" in json.dumps(report["findings"])
    return runs


def built(names, folder):
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        libraries = pool.map(lambda name: specimens.build(name, folder / name), names)
        return dict(zip(names, libraries, strict=True))


@pytest.mark.slow
def test_the_verdict_for_an_h100(audit, tmp_path):
    verdicts = {
        n: verdict(audit(path, "--arch", "9.0")) for n, path in built(QUICK, tmp_path).items()
    }
    assert verdicts == {name: SPECIMENS[name][0] for name in QUICK}


@pytest.mark.slow
def test_the_verdict_is_what_happens_on_an_h100(audit, tmp_path):
    query = ("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    if not shutil.which(query[0]) or run(*query, check=False).stdout.split()[:1] != ["9.0"]:
        pytest.skip("needs a GPU of arch 9.0")

    def launched(path):
        for outcome, jit in ((NATIVE, "1"), (PTX, "0")):
            env = {"CUDA_DISABLE_PTX_JIT": jit, "CUDA_CACHE_DISABLE": "1"}
            if not run(sys.executable, specimens.__file__, path, env=env, check=False).returncode:
                return outcome
        return FAILS

    libraries = built(list(SPECIMENS), tmp_path)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        happened = dict(zip(libraries, pool.map(launched, libraries.values()), strict=True))
    assert {n: verdict(audit(path, "--arch", "9.0")) for n, path in libraries.items()} == happened
    assert {name: expected for name, (expected, _) in SPECIMENS.items()} == happened


def test_nvccs_link_stub_is_neither_code_nor_a_fault(audit, tmp_path):
    script = f"nvcc -arch=sm_80 -Xcompiler -fPIC -c {KERNEL}; nvcc -shared kernel.o -o gpu.so;"
    script += "echo 'int f;' > h.c; nvcc -arch=sm_80 -Xcompiler -fPIC -shared h.c -o cpu.so"
    run("sh", "-ec", script, cwd=tmp_path)
    report = audit(tmp_path / "gpu.so", "--arch", "8.0+PTX")
    assert (findings_in(report), report["modules"][0]["targets"]) == ([], ["sm_80", "compute_80"])
    assert findings_in(audit(tmp_path / "cpu.so", "--arch", "8.0")) == [("no-device-code", "error")]


def test_specific_code_stands_for_its_own_gpu_alone(audit, build):
    library = build("__global__ void k(int* x) { *x = 1; }", "sm_87 sm_90a sm_100a compute_100a")
    assert findings_in(audit(library, "--arch", "9.0")) == []
    assert findings_in(audit(library, "--arch", "10.0")) == [("missing-arch", "warning", "k")]
    for arch in ("8.9", "10.3", "9.0+PTX"):
        assert findings_in(audit(library, "--arch", arch)) == [("missing-arch", "error", "k")]


def test_kernels_that_are_empty_on_purpose_are_told_apart(audit, build):
    text = "struct Sm90; struct Sm80; __global__ void nothing() {}\n"
    text += "__global__ void wait(long n) { for (long t = clock64(); clock64() - t < n;); }\n"
    text += '__global__ void hello(int n) { printf("%d", n); }\n'
    text += guarded("template <class Arch> __global__ void gemm(int* x)")
    text += "template <bool On> __global__ void maybe(int* x) { if (On) *x = 1; }\n"
    text += guarded("template <class T> __global__ void cast(T* x)", "__CUDA_ARCH__ >= 800")
    text += "void* used[] = {(void*)gemm<Sm90>, (void*)maybe<true>, (void*)maybe<false>,"
    library = build(f"#include <cstdio>\n{text} (void*)cast<nv_bfloat16>}};", "sm_75 sm_80 sm_90")
    assert findings_in(audit(library, "--arch", "8.0 9.0")) == []
    assert findings_in(audit(library, "--arch", "7.5")) == [("empty-kernel", "error", "cast<bf16>")]


def test_a_kernel_that_is_empty_on_the_arch_it_is_named_for(audit, build):
    text = guarded("__global__ void gemm_sm90(int* x)", "__CUDA_ARCH_FEAT_SM90_ALL")
    library = build(text + "__global__ void other(int* x) { *x = 1; }", "sm_80 sm_90")
    assert findings_in(audit(library, "--arch", "8.0")) == []
    assert findings_in(audit(library, "--arch", "9.0")) == [("empty-kernel", "error", "gemm_sm90")]


@pytest.mark.parametrize("mode", ["-cubin", "-ptx"])
def test_each_way_to_be_empty_on_each_arch(tmp_path, mode):
    bodies = {"returns": "", "traps": "__trap();", "asserts": "assert(0);", "works": "*x = 1;"}
    text = "".join(f'extern "C" __global__ void {n}(int* x) {{ {b} }}\n' for n, b in bodies.items())
    (tmp_path / "k.cu").write_text(f"#include <cassert>\n{text}")
    archs = run("nvcc", "--list-gpu-code").stdout.split()
    for arch in [*archs, "sm_90a"] if mode == "-cubin" else archs[:1]:
        run("nvcc", mode, f"-arch={arch}", "k.cu", "-o", "k", cwd=tmp_path)
        code = (tmp_path / "k").read_bytes()
        assert kernels.target_of(code).partition("_")[2] == arch.partition("_")[2]
        empty = {"returns": Emptiness.RETURNS, "traps": Emptiness.TRAPS, "asserts": Emptiness.TRAPS}
        assert kernels.image(code, mode == "-ptx") == (set(bodies), empty), arch


def test_loose_files_are_read_and_count_together(audit, build, tmp_path):
    text, folder = guarded("__global__ void k(int* x)", "__CUDA_ARCH__ >= 800"), tmp_path / "p"
    build(text, "sm_75", "p/k75.cubin", "-cubin")
    (folder / "empty.ptx").touch()
    report = audit(folder, "--arch", "8.0 9.0")
    assert findings_in(report) == [("missing-arch", "error", "k"), ("unreadable-code", "error")]
    assert any("empty.ptx" in sentence for sentence in audit(folder)["not_checked"])
    (folder / "empty.ptx").unlink()
    build(text, "sm_80", "p/k80.cubin", "-cubin")
    build(text, "compute_90", "p/k.PTX", "-ptx")
    assert findings_in(audit(folder, "--arch", "8.0 9.0")) == [("ptx-only", "warning", "k")]
    assert findings_in(audit(folder, "--arch", "7.5")) == [("empty-kernel", "error", "k")]
    fatbin = build(text, "sm_80 sm_100", "k.fatbin", "-fatbin")
    assert findings_in(audit(fatbin, "--arch", "8.0 10.0")) == []
    assert findings_in(audit(fatbin, "--arch", "9.0")) == [("missing-arch", "error", "k")]


def test_a_static_library_is_judged(audit, build):
    archive = build("__global__ void k(int* x) { *x = 1; }", "sm_75", "p/libk.a", "-lib")
    assert findings_in(audit(archive.parent, "--arch", "7.5")) == []
    assert findings_in(audit(archive.parent, "--arch", "8.0")) == [("missing-arch", "error", "k")]


def test_against_an_older_build(audit, build):
    def source(types, *others):
        uses = ", ".join(f"(void*)scale<{name}>" for name in types)
        text = "template <class T> __global__ void scale(T* x, double by) { *x = x[int(by)]; }\n"
        return f"{text} void* used[] = {{{uses}}};\n{''.join(others)}"

    gone, late = (guarded(f"__global__ void {name}(int* x)", "1") for name in ("gone", "late"))
    old = build(
        source(["float", "double", "nv_bfloat16"], gone, late), "sm_75 sm_80 sm_90", "old.so"
    )
    new = build(source(["float"], guarded("__global__ void late(int* x)")), "sm_80 compute_90")
    assert findings_in(audit(old, "--against", old)) == []
    assert findings_in(audit(new, "--against", old)) == [
        ("lost-gpu", "error", "T4 (sm_75)"),
        ("lost-kernel", "error", "gone"),
        ("lost-kernel", "error", "late"),
        ("lost-dtype", "error", "bf16 in scale", "fp64 in scale"),
        ("lost-gpu", "warning", "H100 (sm_90)"),
    ]


@pytest.mark.parametrize(
    ("mangled", "family"),
    [
        ("plain", "plain"),
        ("_Z4fullPf", "full"),
        ("_ZN32_GLOBAL__N__122bd10a_4_k_cu_full2anEPf", "an"),
        ("__nv_static_25__6f239e80_4_b_cu_f4346402__Z2stPf", "st"),
        ("_ZN3cub17CUB_200700_SM_8006detail4scanIfEEvPT_", "cub::detail::scan"),
    ],
)
def test_a_kernels_family(mangled, family):
    assert names.family(mangled) == family
