"""`init`, on tiny projects that each have a habit of real ones."""

import functools
import hashlib
import http.server
import io
import json
import shutil
import tarfile
import threading

import pytest
import tomli

from recipe_gen import limits
from recipe_gen.commands.init import trials
from support import HOSTILE, TINY, recipe_gen, snapshot

PRELUDE = """\
import os, subprocess, urllib.request, torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, CppExtension, CUDAExtension
about = dict(name="My_Ops", version="1.10", description="Ops", packages=["my_ops"])
both = ["bind.cpp", "kernel.cu"]
"""
SOURCES = {
    "bind.cpp": """\
#include <torch/extension.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale_fp16", &scale);  // m.def("commented", &scale);
#ifdef WITH_BF16
  m.def("scale_bf16", &scale);
#endif
}
""",
    "library.cpp": 'TORCH_LIBRARY(my_ops, m) { m.def("scale(Tensor x) -> Tensor"); }\n',
    "kernel.cu": '#include "kernel.cuh"\n',
    "kernel.cuh": "#include <curand_kernel.h>\n",
    "my_ops/__init__.py": "",
}


@pytest.fixture
def source(tmp_path):
    def write(setup, **more):
        files = SOURCES | ({"setup.py": PRELUDE + setup} if setup else {}) | more
        for name, text in files.items():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "source" / name).write_text(text)
        shutil.copy(TINY / "LICENSE", tmp_path / "source")
        return tmp_path / "source"

    return write


@pytest.fixture
def init(cli, tmp_path):
    """The manifest, once it is known to render."""

    def call(source, renders=True):
        code, _, error = cli("init", source, "-o", tmp_path / "out")
        assert code == 0, error
        assert cli("render", tmp_path / "out")[0] == (0 if renders else 2)
        text = (tmp_path / "out/recipe-gen.toml").read_text()
        return tomli.loads(text) | {"text": text}

    return call


PROBING = """\
modules = [CppExtension("my_ops._cpu", ["library.cpp"])]
if torch.cuda.is_available() or os.getenv("WANT_GPU", "no") == "yes":
    modules += [CUDAExtension("my_ops._gpu", both), CUDAExtension("my_ops._tag", ["library.cpp"])]
open("written-by-setup", "w").close()
setup(**about, ext_modules=modules, install_requires=["msgpack>=1", "pywin32; os_name == 'nt'"])
"""


def test_a_project_that_is_silently_cpu_only(source, init):
    folder = source(PROBING)
    before = snapshot(folder)
    found = init(folder)
    assert snapshot(folder) == before
    assert found["switches"] == {"cuda": {"WANT_GPU": "yes"}}
    assert found["forcing"]["parts"] == ["fast"]
    assert "setup.py:7 asks about the GPU: torch.cuda.is_available" in found["text"]
    assert [found["package"][key] for key in ("name", "version", "license")] == [
        "my-ops",
        "1.10",
        "MIT",
    ]
    assert found["requirements"]["run"] == ["msgpack-python >=1", "pytorch"]
    assert found["requirements"]["links-torch"]
    assert found["requirements"]["cuda-libraries"] == ["libcurand"]
    library = {"device-code": False, "load": "load_library", "functions": ["my_ops::scale"]}
    assert found["modules"] == [
        {"name": "my_ops._cpu", **library},
        {"name": "my_ops._gpu", "variants": "cuda", "functions": ["scale_fp16"]},
        {"name": "my_ops._tag", "variants": "cuda", **library},
    ]


def test_a_project_with_no_switch_gets_its_probes_answered(source, init):
    found = init(source(PROBING.replace(' or os.getenv("WANT_GPU", "no") == "yes"', "")))
    assert (found["switches"]["cuda"], found["forcing"]["parts"]) == ({}, ["gpu-probes", "fast"])


def test_a_project_that_downloads_and_has_archs_of_its_own(source, init):
    setup = """\
def bdist():
    if os.getenv("MY_FORCE_BUILD", "FALSE") != "TRUE":
        urllib.request.urlretrieve(WHEEL)
assert tuple(map(int, torch.version.cuda.split("."))) >= (11, 6)
archs = os.getenv("MY_ARCHS", "80;90").split(";")
flags = {"nvcc": [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]}
setup(**about, ext_modules=[CUDAExtension("ops", both, extra_compile_args=flags)])
"""
    found = init(source(setup))
    assert found["switches"] == {
        "cuda": {"MY_FORCE_BUILD": "TRUE"},
        "arch-lists": {"MY_ARCHS": "80;90"},
    }
    assert found["floors"] == {"cuda": "11.6", "arch": "8.0"}
    assert found["forcing"]["parts"] == ["compilers", "fast"]
    assert "none" not in found["matrix"]["cuda"]


def test_a_define_that_one_old_arch_drops_is_forced_and_tested(source, init):
    setup = """\
old = min(float(arch) for arch in os.getenv("TORCH_CUDA_ARCH_LIST", "6").split(";")) < 8
flags = [] if old else ["-DWITH_BF16"]
setup(**about, ext_modules=[CUDAExtension("ops", both, extra_compile_args=flags)])
"""
    found = init(source(setup))
    assert found["switches"]["nvcc-flags"] == found["switches"]["cxx-flags"] == ["-DWITH_BF16"]
    assert found["modules"][0]["functions"] == ["scale_fp16", "scale_bf16"]


def test_opt_in_extensions_are_one_line_each(source, init, cli, tmp_path):
    setup = """\
names = [name for name in ("a", "b") if int(os.getenv(f"BUILD_{name.upper()}", 0))]
setup(**about, ext_modules=[CUDAExtension(name, both) for name in names])
"""
    found = init(source(setup), renders=False)
    assert [(m["name"], m["when"]) for m in found["modules"]] == [
        ("a", "BUILD_A"),
        ("b", "BUILD_B"),
    ]
    (tmp_path / "out/recipe-gen.toml").write_text(found["text"].replace("# BUILD_B", "BUILD_B"))
    assert cli("render", tmp_path / "out")[0] == 0
    expected = (tmp_path / "out/recipe/op_test/expected.json").read_text()
    assert '"name": "b"' in expected
    assert '"name": "a"' not in expected


def test_a_cmake_project(source, init):
    summary = HOSTILE + "\n[x]"
    files = {
        "pyproject.toml": '[build-system]\nrequires = ["scikit-build-core"]\n'
        f'[project]\nname = "my-ops"\nversion = "2"\ndescription = {json.dumps(summary)}\n',
        "CMakeLists.txt": "set(CMAKE_CUDA_ARCHITECTURES native)\n"
        "pybind11_add_module(_core bind.cpp kernel.cu)\n"
        "install(TARGETS _core DESTINATION my_ops)\n",
    }
    found = init(source(None, **files))
    assert found["package"]["summary"] == summary
    assert found["modules"][0]["name"] == "my_ops._core"
    assert "cmake" in found["requirements"]["build"]
    assert "compilers" in found["forcing"]["parts"]
    assert "CMakeLists.txt:1 asks about the GPU" in found["text"]


def test_setup_py_runs_no_program(source, init, tmp_path):
    mark = tmp_path / "ran"
    init(source(f"subprocess.call(['touch', '{mark}']); os.system('touch {mark}')\n{PROBING}"))
    assert not mark.exists()


def test_a_setup_py_that_fails_is_marked(source, init):
    found = init(source("raise SystemExit('unsupported')\n"), renders=False)
    assert "TODO: check [[modules]]" in found["text"]
    assert "setup.py:6: SystemExit: unsupported" in found["text"]


def test_a_setup_py_that_hangs_is_stopped(source, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "TIME_LIMIT", 1)
    code, _, error = cli("init", source("while True: pass\n"), "-o", tmp_path / "out")
    assert (code, "did not finish" in error) == (2, True)


@pytest.mark.parametrize("name", ["kernel.cu", "kernel.cuh"])
def test_missing_sources_are_named(source, cli, tmp_path, name):
    folder = source(PROBING)
    (folder / name).unlink()
    code, _, error = cli("init", folder, "-o", tmp_path / "out")
    assert (code, (tmp_path / "out").exists()) == (2, False)
    assert f"\n  {name}\n" in error


def test_a_manifest_is_not_overwritten(source, cli, project):
    before = project.read_text()
    assert cli("init", source(PROBING), "-o", project.parent)[0] == 2
    assert project.read_text() == before


def test_by_name_from_an_index(source, tmp_path):
    (tmp_path / "index/my-ops").mkdir(parents=True)
    archive = shutil.make_archive(
        tmp_path / "index/my-ops/my_ops-1.10", "gztar", source(PROBING).parent, "source"
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        index = f"127.0.0.1:{server.server_port}"
        options = {"env": {"PIP_INDEX_URL": f"http://me:secret@{index}"}, "cwd": tmp_path}
        try:
            assert recipe_gen("init", "my-ops==9", check=False, **options).returncode == 2
            recipe_gen("init", "My_Ops==1.10", **options)
        finally:
            server.shutdown()
    with open(archive, "rb") as file:
        assert tomli.loads((tmp_path / "recipe-gen.toml").read_text())["source"] == {
            "url": f"http://{index}/my-ops/my_ops-1.10.tar.gz",
            "sha256": hashlib.sha256(file.read()).hexdigest(),
        }


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("../escaped", None)], "outside its folder"),
        ([("a/link", "../../.."), ("a/link/escaped", None)], "not a sound sdist"),
        ([("a/link", "/etc")], "not a sound sdist"),
        ([(f"a/{number}", None) for number in range(11)], "past the limit"),
    ],
)
def test_bad_archives(cli, tmp_path, monkeypatch, members, message):
    monkeypatch.setattr(limits, "MAX_FILES", 10)
    with tarfile.open(tmp_path / "bad.tar.gz", "w:gz") as archive:
        for name, link in members:
            member = tarfile.TarInfo(name)
            if link:
                member.type, member.linkname = tarfile.SYMTYPE, link
            archive.addfile(member, io.BytesIO())
    code, _, error = cli("init", tmp_path / "bad.tar.gz", "-o", tmp_path / "out")
    assert (code, message in error) == (2, True), error


def test_a_truncated_archive(source, cli, tmp_path):
    archive = tmp_path / "cut.tar.gz"
    shutil.make_archive(tmp_path / "cut", "gztar", source(PROBING))
    archive.write_bytes(archive.read_bytes()[:-200])
    assert "not a sound sdist" in cli("init", archive, "-o", tmp_path / "out")[2]
