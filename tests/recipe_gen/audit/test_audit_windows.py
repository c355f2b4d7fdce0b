"""The audit of packages for Windows. mingw links the small ones, and MSVC linked the real ones."""

import collections
import random
import re
import zipfile

import pytest

import windows
from recipe_gen.audit.binaries import facts
from recipe_gen.runtime.gpucode.fatbin import fatbins
from support import edit

pytestmark = windows.needs_mingw

MODULE = """
__declspec(dllexport) const char* PyInit_tiny_kernels(int n) {
  return n ? "scale_fp16" : "scale_bf16";
}
"""
NAME = "tiny_kernels.cp312-win_amd64.pyd"
ARCHS = "sm_80 sm_90 compute_90"


@pytest.fixture
def wheel(tmp_path):
    def call(source=MODULE, archs=ARCHS, needs=(), name=NAME, tag="cp312-cp312-win_amd64", meta=""):
        """`needs` is a DLL and a symbol of it."""
        flags = []
        if needs:
            code = f'void g(void) asm("\\"{needs[1]}\\""); '
            (tmp_path / "a.def").write_text(f'LIBRARY "{needs[0]}"\nEXPORTS\n"{needs[1]}"\n')
            flags = [tmp_path / "a.a"]
            windows.run_on_debian(
                "x86_64-w64-mingw32-dlltool", "-d", "a.def", "-l", "a.a", cwd=tmp_path
            )
            source += code + "__declspec(dllexport) void f(void) { g(); }"
        path = tmp_path / f"tiny-1.0-{tag}.whl"
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(windows.library(tmp_path / name, source, archs, *flags), name)
            archive.writestr("tiny-1.0.dist-info/METADATA", f"Name: tiny\nVersion: 1.0\n{meta}\n")
        return path

    return call


def rules(report):
    return [finding["rule"] for finding in report["findings"]]


def test_a_sound_wheel_and_its_file_alone(wheel, audit, project, tmp_path):
    edit(project, "[matrix]", '[matrix]\narchs = "8.0 9.0"')
    for path in (wheel(), tmp_path / NAME):
        report = audit(path, "--manifest", project)
        (module,) = report["modules"]
        assert (rules(report), module["targets"], module["kernels"]) == ([], ARCHS.split(), 1)
        assert any(text.startswith("on Windows: AVX") for text in report["not_checked"])


TORCH = ("C10.dll", "?sizes@TensorImpl@c10@@QEBAXXZ")


@pytest.mark.parametrize(
    ("rule", "made"),
    [
        ("no-device-code", {"archs": ""}),
        ("missing-arch", {"archs": "sm_90 compute_90"}),
        ("missing-module", {"name": "tiny.dll"}),
        ("missing-function", {"source": MODULE.replace("scale_fp16", "x")}),
        ("unimportable-module", {"source": MODULE.replace("PyInit_tiny", "PyInit_other")}),
        ("unimportable-module", {"name": NAME.replace("312", "311")}),
        ("wrong-platform", {"tag": "cp312-cp312-win_arm64"}),
        ("links-libcuda", {"needs": ("nvcuda.dll", "cuInit")}),
        ("debug-runtime", {"needs": ("VCRUNTIME140D.dll", "other")}),
        ("unpinned-library", {"needs": ("cublas64_12.dll", "cublasCreate_v2")}),
        ("unpinned-library", {"needs": TORCH, "meta": "Requires-Dist: torch>=2"}),
        (None, {"needs": TORCH, "meta": "Requires-Dist: torch==2.9.*; os_name == 'nt'"}),
        (
            "wrong-cuda-runtime",
            {
                "needs": ("cudart64_110.dll", "cudaFree"),
                "meta": "Requires-Dist: nvidia-cuda-runtime-cu12",
            },
        ),
        (
            "wrong-python-dll",
            {
                "needs": ("python312.dll", "Py_IsNone"),
                "name": "tiny_kernels.pyd",
                "tag": "cp39-abi3-win_amd64",
            },
        ),
        (
            None,
            {
                "needs": ("python3.dll", "Py_IsNone"),
                "name": "tiny_kernels.pyd",
                "tag": "cp39-abi3-win_amd64",
            },
        ),
    ],
)
def test_each_fault(wheel, audit, project, rule, made):
    edit(project, "[matrix]", '[matrix]\narchs = "8.0 9.0"')
    assert set(rules(audit(wheel(**made), "--manifest", project))) == {rule} - {None}


def test_to_a_package_for_linux_a_dll_is_data(wheel, audit):
    report = audit(wheel(tag="py3-none-manylinux_2_28_x86_64"), "--arch", "8.0")
    assert (report["modules"], rules(report)) == ([], ["no-device-code"])


def test_no_prefix(wheel, cli, tmp_path):
    code, _, error = cli("audit", wheel(), "--prefix", tmp_path)
    assert (code, "is for Windows" in error) == (2, True)


def test_damage_is_named(wheel, cli, tmp_path):
    wheel()
    whole, draw = (tmp_path / NAME).read_bytes(), random.Random(0)
    for size in (2, 70, 500, len(whole) // 2, len(whole) - 1):
        (tmp_path / NAME).write_bytes(whole[:size])
        code, _, error = cli("audit", tmp_path / NAME)
        assert (code, "truncated or damaged" in error) == (2, True)
    for _ in range(40):
        data = bytearray(whole)
        for at in draw.sample(range(2, 1024), 4):
            data[at] = draw.randrange(256)
        (tmp_path / NAME).write_bytes(data)
        assert cli("audit", tmp_path / NAME)[0] in (0, 1, 2)


@pytest.mark.slow
@windows.needs_wine
def test_real_wheels_against_cuobjdump(tmp_path):
    wine = windows.Wine(tmp_path)
    (cuobjdump,) = windows.unpacked("nvidia-cuda-cuobjdump", tmp_path).rglob("cuobjdump.exe")
    compared = collections.Counter()
    for name in ("bitsandbytes", "ctranslate2", "cupy-cuda13x", "deepspeed==0.16.5"):
        folder = windows.unpacked(name, tmp_path / "wheels")
        for binary in facts.read(windows.downloaded(name, tmp_path / "wheels")).binaries:
            path = folder / binary.name
            text = wine(cuobjdump, "-lelf", "-lptx", windows.on_z(path), check=False).stdout
            images = re.findall(r"\.sm_(\w+?)f?\.(cubin|ptx)\s*$", text, re.MULTILINE)
            listed = [("sm_" if kind == "cubin" else "compute_") + arch for arch, kind in images]
            read = [target.rstrip("f") for fatbin in fatbins(path) for target in fatbin]
            assert sorted(read) == sorted(listed), binary.name
            if not listed:
                continue
            symbols = wine(cuobjdump, "-symbols", windows.on_z(path), check=False).stdout
            kernels = set(re.findall(r"ENTRY\s+(\S+)", symbols))
            images = (i for unit in binary.fatbins for t, i in unit.images.items() if t[:2] == "sm")
            assert set().union(*(image.kernels for image in images)) == kernels, binary.name
            compared.update(files=1, images=len(listed), kernels=len(kernels))
    print(compared)
    assert compared["files"] > 20
