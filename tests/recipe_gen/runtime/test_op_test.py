"""The test that recipes carry, on modules built by the real nvcc."""

import ast
import json
import random
import re
import shutil
import sys
import sysconfig

import pytest

from recipe_gen.runtime.gpucode.library import read_fatbins
from support import ROOT, TINY, build_tiny, edit, run, runtime_command

SM_80 = "-gencode=arch=compute_80,code=sm_80"
SM_90 = "-gencode=arch=compute_90,code=sm_90"
PTX_90 = "-gencode=arch=compute_90,code=compute_90"


@pytest.fixture
def op_test(cli, project, tmp_path):
    def call(cuda="12.9"):
        assert cli("render", project, "--arch", "8.0 9.0")[0] == 0
        options = {
            "cwd": project.with_name("recipe"),
            "env": {"PYTHONPATH": str(tmp_path), "PATH": ""},
        }
        result = run(
            *runtime_command(project.with_name("recipe"), "test"), cuda, check=False, **options
        )
        return result.returncode, result.stdout

    return call


def test_a_sound_module_passes(op_test, tmp_path):
    build_tiny(tmp_path, TINY / "kernel.cu", SM_80, SM_90, PTX_90)
    code, out = op_test()
    assert code == 0
    assert "ok tiny_kernels: 2 functions sm_80 sm_90 compute_90" in out
    assert op_test("13.0") == (1, "This recipe has no variant for CUDA '13.0'.\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((SM_90, PTX_90), "lacks sm_80 in 1 of its 1 fatbins"),
        ((SM_80, SM_90), "lacks compute_90"),
        ((SM_80, PTX_90), "lacks sm_90"),
        ((SM_80, "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"), "lacks compute_90"),
        ((SM_80, SM_90, PTX_90, "-DWITHOUT_BF16"), "has no function scale_bf16"),
        ((SM_80, SM_90, PTX_90, "--cudart=none"), "does not load: "),
    ],
)
def test_a_faulty_module_fails(op_test, tmp_path, flags, message):
    build_tiny(tmp_path, TINY / "kernel.cu", *flags)
    code, out = op_test()
    assert code == 1
    assert f"FAILED tiny_kernels {message}" in out


def test_a_python_stand_in_is_not_the_module(op_test, tmp_path):
    (tmp_path / "tiny_kernels.py").write_text("scale_fp16 = scale_bf16 = abs\n")
    assert op_test() == (
        1,
        "FAILED tiny_kernels is not installed as a native module\n"
        "0 of 1 modules are sound. Not tiny_kernels.\n",
    )


def test_a_cpu_build_passes_only_as_the_cpu_variant(op_test, tmp_path):
    build_tiny(tmp_path)
    assert op_test("None")[0] == 0
    code, out = op_test()
    assert code == 1
    assert "holds no GPU code" in out


def test_a_module_that_only_calls_cuda(op_test, audit, project, tmp_path):
    edit(project, "dtypes =", "device-code = false\nuses-cuda = true\ndtypes =")
    (source := tmp_path / "calls.c").write_text("int cudaFree(void *); void f() { cudaFree(0); }")
    module = build_tiny(tmp_path, source)
    assert op_test()[0] == 0
    assert audit(module.parent, "--manifest", project)["ok"]
    build_tiny(tmp_path, "--cudart=none")
    assert op_test("None")[0] == 0
    code, out = op_test()
    assert (code, "names none of CUDA's libraries" in out) == (1, True)
    (finding,) = audit(module.parent, "--manifest", project)["findings"]
    assert finding["rule"] == "no-device-code"


def test_one_source_file_without_an_arch_is_caught(op_test, tmp_path):
    (tmp_path / "other.cu").write_text("__global__ void other() {}\n")
    run("nvcc", "-c", "-Xcompiler=-fPIC", SM_90, PTX_90, "other.cu", cwd=tmp_path)
    build_tiny(tmp_path, TINY / "kernel.cu", tmp_path / "other.o", SM_80, SM_90, PTX_90)
    assert "lacks sm_80 in 1 of its 2 fatbins" in op_test()[1]


def test_an_emptied_kernel_fails_unless_it_is_dispatched(op_test, project, tmp_path):
    body = "\n#if __CUDA_ARCH__ >= 900\n*x = 1;\n#endif\n"
    (tmp_path / "new.cu").write_text(f"namespace ops {{ __global__ void fast(int* x) {{{body}}} }}")
    flags = (SM_80, SM_90, PTX_90, "-Xfatbin=-compress-all")
    build_tiny(tmp_path, TINY / "kernel.cu", tmp_path / "new.cu", *flags)
    code, out = op_test()
    assert (code, "kernels that are empty in sm_80: ops::fast." in out) == (1, True)
    edit(project, "functions =", 'dispatched = ["ops::f*"]\nfunctions =')
    assert op_test()[0] == 0


def test_a_source_file_may_be_built_only_for_the_arch_of_its_kernels(op_test, project, tmp_path):
    def build_with(kernel, *others):
        (tmp_path / "new.cu").write_text(f"__global__ void {kernel}(int* x) {{ *x = 1; }}")
        only_90a = "-gencode=arch=compute_90a,code=sm_90a"
        run("nvcc", "-c", "-Xcompiler=-fPIC", only_90a, "new.cu", cwd=tmp_path)
        build_tiny(tmp_path, TINY / "kernel.cu", tmp_path / "new.o", *others)

    build_with("gemm_sm90", SM_80, SM_90, PTX_90)
    assert op_test()[0] == 0
    build_with("gemm_sm90", SM_90, PTX_90)
    assert "lacks sm_80" in op_test()[1]
    build_with("fast", SM_80, SM_90, PTX_90)
    assert "lacks sm_80" in op_test()[1]
    edit(project, "functions =", 'dispatched = ["fast"]\nfunctions =')
    assert op_test()[0] == 0


def test_nvccs_link_stub_is_neither_code_nor_a_fault(op_test, tmp_path):
    include = f"-I{sysconfig.get_path('include')}"
    link = (
        "nvcc",
        "-shared",
        "-Xcompiler=-fPIC",
        include,
        TINY / "module.c",
        "-o",
        "tiny_kernels.so",
    )
    run(*link, SM_80, SM_90, PTX_90, cwd=tmp_path)
    assert "holds no GPU code" in op_test()[1]
    run("nvcc", "-c", "-Xcompiler=-fPIC", SM_80, SM_90, PTX_90, TINY / "kernel.cu", cwd=tmp_path)
    run(*link, "kernel.o", cwd=tmp_path)
    assert op_test()[0] == 0


def test_only_the_manifest_can_say_what_is_loaded_first(op_test, cli, project, tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    (package / "needs.c").write_text("int helper(void); int use(void) { return helper(); }\n")
    (package / "helper.c").write_text("int helper(void) { return 1; }\n")
    run("nvcc", "-shared", "-Xcompiler=-fPIC", "helper.c", "-o", "libhelper.so", cwd=package)
    build_tiny(package, package / "needs.c")
    preload = f"import ctypes; ctypes.CDLL({str(package / 'libhelper.so')!r}, ctypes.RTLD_GLOBAL)"
    (package / "__init__.py").write_text(preload)
    run(sys.executable, "-c", "import package.tiny_kernels", cwd=tmp_path)

    edit(project, '"tiny_kernels"', '"package.tiny_kernels"')
    code, out = op_test("None")
    assert code == 1
    assert "undefined symbol: helper" in out

    edit(project, "functions =", 'loads-after = ["package.libhelper"]\nfunctions =')
    code, _, error = cli("render", project)
    assert (code, "names package.libhelper, which is not among" in error) == (2, True)
    helper = '[[modules]]\nname = "package.libhelper"\nload = "load_library"\ndevice-code = false\n'
    edit(project, "[[modules]]", helper + "[[modules]]")
    assert "2 of 2 modules are sound" in op_test("None")[1]


def test_a_library_that_registers_torch_ops(op_test, project, tmp_path):
    from torch.utils import cpp_extension

    source = tmp_path / "ops.cpp"
    source.write_text(
        "#include <torch/library.h>\n"
        'TORCH_LIBRARY(tiny, m) { m.def("scale_fp16(Tensor x) -> Tensor"); }\n'
    )
    paths = [f"-I{p}" for p in cpp_extension.include_paths()] + [
        f"-L{p}" for p in cpp_extension.library_paths()
    ]
    build_tiny(tmp_path, source, "-std=c++20", *paths, "-ltorch_cpu", "-lc10")
    edit(project, 'functions = ["', 'load = "load_library"\nfunctions = ["tiny::')
    assert re.findall("FAILED.*", op_test("None")[1]) == [
        "FAILED tiny_kernels has no function tiny::scale_bf16"
    ]


def test_a_damaged_library_is_a_value_error(tmp_path):
    sound = build_tiny(tmp_path, TINY / "kernel.cu", SM_80, "--cudart=none").read_bytes()
    start, rng, refused = sound.index(bytes.fromhex("50ed55ba")), random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(sound)
        at = rng.choice([0x28, start, len(sound) - 2000]) + rng.randrange(40)
        damaged[at : at + 4] = rng.choice([b"\0" * 4, b"\xff" * 4, rng.randbytes(4)])
        (tmp_path / "damaged.so").write_bytes(
            damaged[: rng.choice([None, rng.randrange(len(sound))])]
        )
        try:
            read_fatbins(tmp_path / "damaged.so")
        except ValueError:
            refused += 1
    assert 250 < refused < 500


@pytest.mark.parametrize(("package", "mode"), [("lz4", "speed"), ("zstandard", "size")])
def test_a_missing_decompressor_is_a_failure(op_test, tmp_path, package, mode):
    packing = ("-Xfatbin=-compress-all", f"--compress-mode={mode}")
    build_tiny(tmp_path, TINY / "kernel.cu", SM_80, SM_90, PTX_90, *packing)
    assert op_test()[0] == 0
    (tmp_path / f"{package}.py").write_text("raise ImportError\n")
    code, out = op_test()
    assert (code, f"without the Python package {package}" in out) == (1, True)


def test_no_module_is_never_reported_as_sound(op_test, project):
    edit(project, "functions =", 'variants = "cuda"\nfunctions =')
    assert op_test("None") == (
        0,
        "Nothing was examined: the CPU variant declares no native module.\n",
    )
    expected = project.with_name("recipe") / "runtime.json"
    table = json.loads(expected.read_text())["op_test"]
    expected.write_text(json.dumps({"op_test": table | {"modules": []}}))
    result = run(*runtime_command(expected.parent, "test"), "12.9", check=False)
    assert (result.returncode, "nothing was examined" in result.stdout) == (1, True)


def too_new_for_python_3_8(source):
    """The usual slips: a class that takes no subscript there, or a function that it lacks."""
    tree = ast.parse(source, feature_version=(3, 8))
    generic = {"dict", "frozenset", "list", "set", "tuple", "type"}
    annotations = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in ("collections", "collections.abc"):
            generic |= {alias.name for alias in node.names}
        annotations += [getattr(node, "annotation", None), getattr(node, "returns", None)]
    never_evaluated = {node for root in filter(None, annotations) for node in ast.walk(root)}
    later = {"removeprefix", "removesuffix", "is_relative_to", "with_stem", "cache", "pairwise"}
    return [
        ast.unparse(node)
        for node in ast.walk(tree)
        if node not in never_evaluated
        if (isinstance(node, ast.Subscript) and getattr(node.value, "id", None) in generic)
        or (isinstance(node, ast.Attribute) and node.attr in later)
        or (isinstance(node, ast.keyword) and node.arg == "strict")
    ]


def test_it_keeps_to_the_oldest_python_that_render_accepts():
    slip = "from collections.abc import Mapping\nImages = Mapping[str, int]\nx: Mapping[str, int]"
    assert too_new_for_python_3_8(slip) == ["Mapping[str, int]"]
    for path in (ROOT / "recipe_gen/runtime").rglob("*.py"):
        assert too_new_for_python_3_8(path.read_text()) == [], path


@pytest.mark.slow
def test_it_runs_on_python_3_8(cli, project, tmp_path):
    manager = shutil.which("micromamba") or shutil.which("mamba")
    where = ("-p", tmp_path / "env", "--override-channels", "-c", "conda-forge")
    run(manager, "create", "-qy", *where, "python=3.8", "lz4", "zstandard")
    python = tmp_path / "env/bin/python"
    include = tmp_path / "env/include"
    nvcc = ("nvcc", "-shared", "-Xcompiler=-fPIC", f"-I{include}", f"-I{include}/python3.8")
    sources = (TINY / "module.c", TINY / "kernel.cu")
    run(*nvcc, *sources, SM_90, PTX_90, "-o", tmp_path / "tiny_kernels.so")
    assert cli("render", project, "--python", "3.8", "--arch", "9.0")[0] == 0
    options = {"cwd": project.with_name("recipe"), "env": {"PYTHONPATH": str(tmp_path)}}
    assert (
        "1 of 1 modules are sound"
        in run(*runtime_command(options["cwd"], "test", python), "12.9", **options).stdout
    )
