"""`wheels`, with toolchains that are really fetched, and the real auditwheel and uv."""

import email
import shutil
import sys
import zipfile

import pytest

from feedstocks import serving
from recipe_gen.audit.binaries import linking
from recipe_gen.building.wheel import archive
from recipe_gen.runtime.gpucode.fatbin import fatbins
from support import ROOT, edit, run, run_on_debian
from venvs import new_cache, new_venv, python_in, without_toolkit

PYTHON = "3.13"  # that of the tests, so that they can install the result
TAGS = "cp313-cp313-manylinux_2_28_x86_64"
NEWER_CXX = ROOT / "tests/projects/newer_cxx"

PATCH = """\
--- a/module.c
+++ b/module.c
@@ -3 +3 @@
-static PyObject* scale(PyObject* self, PyObject* x) { return PyNumber_Add(x, x); }
+static PyObject* scale(PyObject* self, PyObject* x) { return PyNumber_Multiply(x, x); }
"""
STEPS = """
[build]
before = ['export GREETING="from $PKG_NAME"', { if = "cpu", then = 'test -z "$BROKEN"' }]
after = ['echo "TEXT = \\"$GREETING\\"" >"$SP_DIR/greeting.py"']
"""


@pytest.fixture
def wheels(tmp_path):
    cache = new_cache(tmp_path / "cache")

    def call(project, *flags, **options):
        flags = ("--python", PYTHON, "--gpu", "A100", *flags)
        return without_toolkit(cache, "wheels", project, *flags, **options)

    return call


def unpacked(project, name):
    folder = project.parent.with_name("unpacked") / name
    archive.unpack(project.parent / "dist/wheels/files" / name, folder)
    return folder


def requirements(folder):
    metadata = email.message_from_bytes((archive.dist_info(folder) / "METADATA").read_bytes())
    return metadata.get_all("Requires-Dist", [])


@pytest.mark.long
def test_from_a_manifest_to_an_index(wheels, project, tmp_path):
    project.with_name("square.patch").write_bytes(PATCH.replace("\n", "\r\n").encode())
    edit(project, 'path = "."', 'path = "."\npatches = ["square.patch"]')
    project.write_text(project.read_text() + STEPS)
    name = f"tiny-1.10+cu.13.0-{TAGS}.whl"

    # The user's variables do not reach the build, so the CPU variant's step fails under `set -u`.
    result = wheels(project, "--cuda", "none,13.0", env={"BROKEN": ""}, check=False)
    assert result.returncode == 1
    assert "cp313-cpu    FAILED\n  it did not build." in result.stdout
    assert f"cp313-cu130  built  {name}\n" in result.stdout
    folder = unpacked(project, name)
    (module,) = folder.glob("tiny_kernels.*.so")
    assert fatbins(module) == [{"sm_80", "compute_80"}]
    assert linking.read(module).rpath == linking.read(module).runpath == []
    (licence,) = archive.dist_info(folder).glob("licenses/cuda-cudart-static*/*")
    assert "NVIDIA" in licence.read_text()

    venv = new_venv(tmp_path / "venv")
    with serving(project.parent / "dist/wheels") as url:
        pip = (sys.executable, "-m", "pip", "--isolated", "--python", venv / "bin/python")
        run(*pip, "install", "--index-url", f"{url}/cu.13.0", "tiny")
    code = "import greeting, tiny_kernels; print(tiny_kernels.scale_bf16(5), greeting.TEXT)"
    assert python_in(venv, code) == "25 from tiny\n"

    again = (project, "--cuda", "none,13.0", "--only", "cp313-cu130")
    edit(project, "One kernel", "A kernel")
    assert f"cp313-cu130  kept   {name}\n" in wheels(*again).stdout
    wheel = project.parent / "dist/wheels/files" / name
    published = wheel.read_bytes()
    edit(project.with_name("kernel.cu"), "__global__", "\n__global__")
    result = wheels(*again, check=False)
    assert (result.returncode, "built from other sources" in result.stdout) == (1, True)
    assert wheel.read_bytes() == published


def stand_in_torch(folder):
    """An index like torch's own, with a wheel that has one C++ function."""
    root = folder / "unpacked"
    files = {
        "torch/__init__.py": "from . import cuda, version",
        "torch/cuda.py": "",
        "torch/version.py": "__version__ = '2.9.0+cu130'\ncuda = '13.0'\n",
        "torch/lib/c10.cpp": "namespace c10 { int check() { return 29; } }",
        "torch-2.9.0+cu130.dist-info/METADATA": "Metadata-Version: 2.1\nName: torch\n"
        "Version: 2.9.0+cu130\n",
        "torch-2.9.0+cu130.dist-info/WHEEL": f"Wheel-Version: 1.0\nTag: {TAGS}\n",
    }
    for header in ("cublas_v2.h", "cusolverDn.h", "cusparse.h"):  # or they would be fetched
        files[f"nvidia/cu13/include/{header}"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    run_on_debian("g++", "-shared", "-fPIC", "c10.cpp", "-o", "libc10.so", cwd=root / "torch/lib")
    page = folder / "cu130/torch/index.html"
    page.parent.mkdir(parents=True)
    archive.pack(root, page.with_name(f"torch-2.9.0+cu130-{TAGS}.whl"))
    page.write_text(f'<a href="torch-2.9.0%2Bcu130-{TAGS}.whl">torch</a>')
    return folder


@pytest.mark.slow
def test_a_project_that_links_torch_openmp_and_a_new_libstdcxx(wheels, tmp_path):
    project = shutil.copytree(NEWER_CXX, tmp_path / "newer") / "recipe-gen.toml"
    with serving(stand_in_torch(tmp_path / "index")) as url:
        wheels(project, "--cuda", "13.0", "--torch-index", url)
    folder = unpacked(project, f"newer_cxx-2.0+cu.13.0.torch.2.9-3-{TAGS}.whl")
    assert requirements(folder) == ["torch==2.9.*", "nvidia-cuda-runtime==13.*"]
    (module,) = folder.glob("newer/ops.*.so")
    entries = {*linking.read(module).rpath, *linking.read(module).runpath}
    assert entries == {
        f"$ORIGIN/../{n}" for n in ("torch/lib", "nvidia/cu13/lib", "newer_cxx.libs")
    }
    assert [path.name[:8] for path in folder.glob("*.libs/*")] == ["libgomp-"]
    assert list(archive.dist_info(folder).glob("licenses/libgomp/*"))


@pytest.mark.slow
def test_an_abi3_wheel_serves_every_python(wheels, project):
    edit(project.with_name("setup.py"), '["module.c"])', '["module.c"], py_limited_api=True)')
    project.write_text(project.read_text() + "[build]\nabi3 = true\n")
    said = wheels(project, "--cuda", "none", "--python", "3.12").stdout
    assert "abi3-cpu  built  tiny-1.10+cpu-cp312-abi3-manylinux_2_28_x86_64.whl\n" in said
    (wheel,) = project.parent.glob("dist/wheels/files/*.whl")
    assert "tiny_kernels.abi3.so" in zipfile.ZipFile(wheel).namelist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('TINY_CUDA = "1"', 'TINY_CUDA = ""', "holds no GPU code"),
        ('TINY_CUDA = "1"', 'TINY_CUDA = "1", TINY_FAULT = "function"', "no function scale_bf16"),
        ('version = "1.10"', 'version = "1.11"', "built version 1.10, and the manifest has 1.11"),
    ],
)
def test_a_wrong_wheel_is_not_published(wheels, project, old, new, message):
    edit(project, old, new)
    result = wheels(project, "--cuda", "13.0", check=False)
    assert (result.returncode, message in result.stdout) == (1, True), result.stdout
    assert not list(project.parent.glob("dist/wheels/files/*"))
