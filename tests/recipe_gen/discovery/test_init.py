"""`init`, on tiny projects that each have a habit of real ones."""

import io
import re
import shutil
import tarfile

import pytest
import tomli

from drafts import todos
from recipe_gen import limits
from recipe_gen.discovery import drafting
from recipe_gen.discovery.workspace import Limits
from support import run, runtime_command, snapshot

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
    draft = init(folder)
    assert snapshot(folder) == before
    assert draft["switches"] == {"cuda": {"WANT_GPU": "yes"}}
    assert draft["forcing"]["parts"] == []
    assert "one-job" not in draft["matrix"]
    assert "setup.py:7 asks about the GPU: torch.cuda.is_available" in draft["text"]
    assert [draft["package"][key] for key in ("name", "version", "license")] == [
        "my-ops",
        "1.10",
        "MIT",
    ]
    assert draft["requirements"]["run"] == ["msgpack-python >=1", "pytorch"]
    assert draft["requirements"]["links-torch"]
    assert draft["requirements"]["cuda-libraries"] == ["libcurand"]
    library = {"device-code": False, "load": "load_library", "functions": ["my_ops::scale"]}
    assert draft["modules"] == [
        {"name": "my_ops._cpu", **library},
        {"name": "my_ops._gpu", "variants": "cuda", "functions": ["scale_fp16"]},
        {"name": "my_ops._tag", "variants": "cuda", **library},
    ]


def test_a_project_with_no_switch_gets_its_probes_answered(source, init):
    draft = init(source(PROBING.replace(' or os.getenv("WANT_GPU", "no") == "yes"', "")))
    assert (draft["switches"]["cuda"], draft["forcing"]["parts"]) == ({}, ["gpu-probes"])


LOOKS_FOR_NVCC = """\
import shutil
sources = both if shutil.which("nvcc") and {condition} else both[:1]
setup(**about, ext_modules=[CUDAExtension("ops", sources)])
"""


def test_a_project_that_uses_any_nvcc_gets_only_the_part_that_hides_it(source, init):
    draft = init(source(LOOKS_FOR_NVCC.format(condition="True")))
    assert draft["forcing"]["parts"] == ["gpu-probes"]
    assert "# gpu-probes: the project uses any nvcc that it finds" in draft["text"]


def test_nvcc_is_not_hidden_from_a_project_that_also_needs_a_switch(source, init):
    draft = init(source(LOOKS_FOR_NVCC.format(condition='os.getenv("USE_CUDA")')))
    assert draft["switches"]["cuda"] == {"USE_CUDA": "1"}
    assert draft["matrix"]["cuda"][0] == "none"
    assert draft["forcing"]["parts"] == []


@pytest.mark.parametrize("libraries", [[], ["cuda"]], ids=["no-build-table", "build-table"])
def test_the_runtime_key_only_has_to_be_uncommented(source, init, libraries):
    draft = init(source(f"more = dict(libraries={libraries})\n{ONE}"))
    assert "runtime" not in draft.get("build", {})
    manifest = tomli.loads(re.sub(r"(?m)^# (?=\[build]|runtime =)", "", draft["text"]))
    assert manifest["build"]["runtime"] == "required"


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
    draft = init(source(setup))
    assert draft["switches"] == {
        "cuda": {"MY_FORCE_BUILD": "TRUE"},
        "arch-lists": {"MY_ARCHS": "80;90"},
    }
    assert draft["floors"] == {"cuda": "11.6", "arch": "8.0"}
    assert draft["forcing"]["parts"] == ["compilers"]
    assert "none" not in draft["matrix"]["cuda"]


def test_a_define_that_one_old_arch_drops_is_forced_and_tested(source, init):
    setup = """\
old = min(float(arch) for arch in os.getenv("TORCH_CUDA_ARCH_LIST", "6").split(";")) < 8
flags = [] if old else ["-DWITH_BF16"]
setup(**about, ext_modules=[CUDAExtension("ops", both, extra_compile_args=flags)])
"""
    draft = init(source(setup))
    assert draft["switches"]["nvcc-flags"] == draft["switches"]["cxx-flags"] == ["-DWITH_BF16"]
    assert draft["modules"][0]["functions"] == ["scale_fp16", "scale_bf16"]


def test_opt_in_extensions_are_one_line_each(source, init, cli, tmp_path):
    setup = """\
names = [name for name in ("a", "b") if int(os.getenv(f"BUILD_{name.upper()}", 0))]
setup(**about, ext_modules=[CUDAExtension(name, both) for name in names])
"""
    draft = init(source(setup), renders=False)
    assert [(m["name"], m["when"]) for m in draft["modules"]] == [
        ("a", "BUILD_A"),
        ("b", "BUILD_B"),
    ]
    (tmp_path / "out/recipe-gen.toml").write_text(draft["text"].replace("# BUILD_B", "BUILD_B"))
    assert cli("render", tmp_path / "out")[0] == 0
    expected = (tmp_path / "out/recipe/runtime.json").read_text()
    assert '"name": "b"' in expected
    assert '"name": "a"' not in expected


SKIPPING = """\
def has_old_numba():
    import numba
    return numba.__version__.startswith("0.59")

def can(check):
    try:
        return check()
    except ImportError:
        return False

checks = {
    "a": lambda: True,
    "b": lambda: True,
    "header": lambda: os.path.isfile(f"{CUDA_HOME}/include/cutlass/cutlass.h"),
    "old": has_old_numba,
    "never": lambda: False,
    "absent": lambda: __import__("no_such_kernels"),
}
asked = [n for n in checks if int(os.getenv(f"BUILD_{n.upper()}", os.getenv("BUILD_ALL", 0)))]
names = [name for name in checks if can(checks[name]) and name in asked]
if can(lambda: __import__("other_vendor")):
    names, both = asked, ["bind.cpp"]
setup(**about, ext_modules=[CUDAExtension(name, both) for name in names])
"""


def test_an_extension_that_is_skipped_in_silence_is_tested_or_excused(source, init, cli, tmp_path):
    draft = init(source(SKIPPING), renders=False)
    assert '# BUILD_HEADER = "1"  # add to host: cutlass\n' in draft["text"]
    assert '# BUILD_OLD = "1"  # add to host: numba 0.59.*\n' in draft["text"]
    assert "they built nothing: BUILD_NEVER\n" in draft["text"]
    assert {module["or-when"] for module in draft["modules"]} == {"BUILD_ALL"}
    text = draft["text"].replace("# BUILD_ALL", "BUILD_ALL")
    (tmp_path / "out/recipe-gen.toml").write_text(text.replace('# BUILD_B = "1"', 'BUILD_B = "0"'))
    assert cli("render", tmp_path / "out")[0] == 0
    process = run(*runtime_command(tmp_path / "out/recipe", "test"), "12.9", check=False)
    assert process.returncode == 1
    assert re.findall(r"FAILED (\w+) is not installed", process.stdout) == ["a", "header", "old"]
    assert "left out absent: conda-forge has no no-such-kernels\n" in process.stdout


def test_setup_py_runs_no_program(source, init):
    setup = """\
subprocess.call(["touch", "ran"])
os.system("touch ran")
about["description"] = f"ran: {os.path.exists('ran')}"
"""
    assert init(source(setup + PROBING))["package"]["summary"] == "ran: False"


def test_a_setup_py_that_fails_is_marked(source, init):
    draft = init(source("raise SystemExit('unsupported')\n"), renders=False)
    assert "TODO: check [[modules]]" in draft["text"]
    assert "setup.py:6: SystemExit: unsupported" in draft["text"]


def test_a_setup_py_that_hangs_is_stopped(source, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(drafting, "LIMITS", Limits(script_seconds=1))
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


ONE = 'setup(**about, ext_modules=[CUDAExtension("ops", both, **more)])\n'


def test_a_question_with_no_answer_is_a_todo_if_it_matters(source, init):
    asks = "if torch._C._has_magic():\n    {}\nmore = {{}}\n" + ONE
    assert "unknown here" not in init(source(asks.format("print()")))["text"]
    draft = init(source(asks.format("both.append('library.cpp')")))
    assert "unknown here: setup.py:6 torch._C._has_magic()" in draft["text"]


def test_a_script_that_insists_on_an_answer_gets_it(source, init):
    setup = "import jax\nassert jax.is_new()\nmore = {'include_dirs': [jax.ffi.include_dir()]}\n"
    draft = init(source(setup + ONE))
    assert (todos(draft), draft["modules"][0]["name"]) == ([], "ops")
    assert "jax" in draft["requirements"]["host"]


@pytest.mark.parametrize(
    ("line", "torch", "cudas"),
    [
        ("assert torch.__version__ >= '2.6.0'", "2.10", ["12.9", "13.0"]),
        ("about['install_requires'] = ['torch>=2.2,<=2.5.1']", "2.5", ["12.6"]),
        ("assert torch.__version__ < (2, 9), 'torch is too new'", "2.8", ["12.9"]),
    ],
)
def test_the_torch_satisfies_the_project(source, init, line, torch, cudas):
    draft = init(source(f"{line}\nmore = {{}}\n{ONE}"))
    assert (draft["matrix"]["torch"], draft["matrix"]["cuda"]) == (torch, cudas)


@pytest.mark.parametrize(("guard", "has_cpu"), [("ifdef WITH_CUDA", True), ("pragma once", False)])
def test_no_cpu_variant_where_the_cpp_needs_cuda(source, init, guard, has_cpu):
    setup = 'setup(**about, ext_modules=[CUDAExtension("ops", both if CUDA_HOME else both[:1])])'
    end = "#endif" if has_cpu else ""
    text = f"#{guard}\n#include <cuda_runtime.h>\n{end}\n"
    assert ("none" in init(source(setup, **{"bind.cpp": text}))["matrix"]["cuda"]) == has_cpu


def test_archs_for_each_module(source, init):
    setup = """\
hopper = {"nvcc": ["-gencode=arch=compute_90a,code=sm_90a"]}
modules = [CUDAExtension("ops", both), CUDAExtension("hopper", both, extra_compile_args=hopper)]
setup(**about, ext_modules=modules)
"""
    assert [module.get("archs") for module in init(source(setup))["modules"]] == [None, "9.0a"]


def test_an_arch_variable_with_no_default_and_a_module_for_each(source, init):
    setup = """\
asked = os.getenv("MY_CUDA_ARCHS") or "%d%d" % torch.cuda.get_device_capability()
setup(**about, ext_modules=[
    CUDAExtension(f"ops_{a}", both, extra_compile_args=[f"-gencode=arch=compute_{a},code=sm_{a}"])
    for a in map(int, asked.split(","))
])
"""
    draft = init(source(setup))
    assert draft["switches"]["arch-lists"] == {"MY_CUDA_ARCHS": "80,90"}
    modules = {module["name"]: (module["archs"], module.get("if")) for module in draft["modules"]}
    assert (modules["ops_90"], modules["ops_70"]) == (("9.0", None), ("7.0", "cuda == 12"))


@pytest.mark.parametrize(
    ("flags", "kernel", "reason"),
    [
        (["-std=c++17"], "", "fixes a C++ standard"),
        ([], "template <class T> __global__ void k(T *x);", "from another file"),
    ],
)
def test_the_wrappers_are_carried_where_needed(source, init, flags, kernel, reason):
    draft = init(source(f"more = dict(extra_compile_args={flags})\n{ONE}", **{"kernel.cu": kernel}))
    assert ("compilers" in draft["forcing"]["parts"], reason in draft["text"]) == (True, True)


def test_the_wrappers_are_carried_for_the_cpu_variants_flags(source, init):
    setup = """\
on_cpu = CppExtension("ops", both[:1], extra_compile_args=["-march=" + "native"])
setup(**about, ext_modules=[CUDAExtension("ops", both) if CUDA_HOME else on_cpu])
"""
    assert init(source(setup))["forcing"]["parts"] == ["compilers"]


def test_an_empty_submodule_is_named(source, cli, tmp_path):
    files = {
        ".gitmodules": '[submodule "c"]\n\tpath = third/cutlass\n',
        "kernel.cu": "#include <cutlass/cutlass.h>\n",
    }
    folder = source(f"more = dict(include_dirs=['third/cutlass/include'])\n{ONE}", **files)
    code, _, error = cli("init", folder, "-o", tmp_path / "out")
    assert (code, "lacks the submodule third/cutlass" in error) == (2, True)


def test_a_file_that_the_script_misses_is_named(source, cli, tmp_path):
    code, _, error = cli("init", source("open('requirements.txt')"), "-o", tmp_path / "out")
    assert (code, "\n  requirements.txt\n" in error) == (2, True)


def test_each_run_finds_what_an_earlier_one_deleted(source, init):
    setup = f"open('version.txt').close()\nos.remove('version.txt')\n{PROBING}"
    assert init(source(setup, **{"version.txt": ""}))["switches"] == {"cuda": {"WANT_GPU": "yes"}}


def test_a_download_stays_off_and_is_reported(source, init):
    setup = """\
try:
    urllib.request.urlretrieve("http://127.0.0.1:1/blob.tgz")
except OSError:
    more = {}
"""
    (todo,) = todos(init(source(setup + ONE)))
    assert "setup.py:7 http://127.0.0.1:1/blob.tgz" in todo


def test_names_are_the_channels(source, init):
    names = ["huggingface-hub", "ml-dtypes", "ruamel-yaml", "tables>=3", "no-such-thing-at-all"]
    draft = init(source(f"about['install_requires'] = {names}\nmore = {{}}\n{ONE}"))
    assert draft["requirements"]["run"] == [
        *("huggingface_hub", "ml_dtypes", "no-such-thing-at-all"),
        *("pytables >=3", "pytorch", "ruamel.yaml"),
    ]
    assert ["no-such-thing-at-all" in todo for todo in todos(draft)] == [True]


def test_names_are_marked_where_the_channel_cannot_be_read(source, init, monkeypatch, tmp_path):
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", (tmp_path / "nowhere").as_uri())
    (todo,) = todos(init(source(PROBING)))
    assert "index could not be read" in todo


CYTHON = """\
import os, shutil
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
class Build(build_ext):
    def build_extension(self, extension):
        os.system(f"{shutil.which('nvcc')} -c kernel.cu -o kernel.o && ar rcs libk.a kernel.o")
        extension.extra_objects.append("libk.a")
        super().build_extension(extension)
setup(name="my-ops", version="1", description="Ops", url="https://example.org",
      ext_modules=cythonize([Extension("my_ops.fast", ["my_ops/fast.pyx"], libraries=["cudart"])]),
      cmdclass={"build_ext": Build})
"""


def test_cython_with_kernels_from_its_own_nvcc_call(source, init):
    files = {
        "setup.py": CYTHON,
        "my_ops/fast.pyx": 'include "more.pxi"\ndef scale(x):\n    pass\n',
        "my_ops/more.pxi": 'cdef extern from "<cufft.h>":\n    pass\n',
    }
    draft = init(source(None, **files))
    assert draft["modules"] == [{"name": "my_ops.fast", "variants": "cuda", "functions": ["scale"]}]
    requirements = draft["requirements"]
    assert ("cython" in requirements["host"], requirements["links-torch"]) == (True, False)
    assert requirements["cuda-libraries"] == ["cuda-cudart", "libcufft", "libcurand"]


@pytest.mark.parametrize(
    ("code", "has_kernels"),
    [
        ("void* pin(void* p) { cudaHostAlloc(&p, 1, 0); return p; }", False),
        ('KERNEL fill(float* x) { *x = twice(*x); }\n#include "more.h"', True),
        ("#ifdef X\n#include <loops.cuh>\n#endif\nauto f = [] __device__() {};", True),
    ],
)
def test_a_headers_device_functions_are_no_kernels(source, init, code, has_kernels):
    setup = 'setup(**about, ext_modules=[CUDAExtension("a", both), CUDAExtension("b", ["b.cu"])])'
    header = "#include <cooperative_groups.h>\n__device__ float twice(float x) { return 2 * x; }"
    files = {
        "b.cu": f'#include "b.h"\n{code}',
        "b.h": header,
        "more.h": "#define KERNEL __global__",
    }
    assert init(source(setup, **files))["modules"][1].get("device-code", True) == has_kernels


def test_a_project_that_only_links_cuda(source, init):
    setup = """\
from setuptools import Extension, setup
setup(name="my-ops", version="1", ext_modules=[Extension("drive", ["drive.c"], libraries=["cuda"])])
"""
    text = "#include <cuda.h>\n#include <mpi.h>\nvoid f() { PyModule_Create(0); }\n"
    draft = init(source(None, **{"setup.py": setup, "drive.c": text}))
    (module,) = draft["modules"]
    assert (module["uses-cuda"], module["device-code"]) == (True, False)
    assert draft["build"]["missing-libraries"] == [{"if": "cuda", "then": "libcuda.so.1"}]
    assert "openmpi" in draft["requirements"]["host"]


@pytest.mark.parametrize(
    ("variable", "value", "is_settled"),
    [("OFFLINE", "1", True), ("CUB_INCLUDE_DIR", {"expand": "${PREFIX}/include"}, False)],
)
def test_the_variable_against_a_download(source, init, variable, value, is_settled):
    setup = f"""\
if os.getenv("NO_CUDA"):
    both.pop()
elif not os.getenv("{variable}"):
    urllib.request.urlretrieve("http://127.0.0.1:1/cub.tgz")
more = dict()
"""
    draft = init(source(setup + ONE))
    assert (draft["switches"]["all"], not todos(draft)) == ({variable: value}, is_settled)


def test_a_switch_that_fails_is_kept_with_its_error(source, init):
    setup = """\
assert not os.getenv("USE_CUDA"), "no SDK"
setup(**about, ext_modules=[CppExtension("ops", both[:1])])
"""
    draft = init(source(setup))
    assert draft["switches"]["cuda"] == {"USE_CUDA": "1"}
    assert "AssertionError: no SDK" in todos(draft)[0]


def test_requirements_in_their_rarer_forms(source, init):
    setup = """\
about["install_requires"] = ["nvidia-cublas-cu12>=12.1", "jax[cuda12]"]
more, about["extras_require"] = {}, {":os_name == 'posix'": ["tqdm"], "test": ["pytest"]}
"""
    draft = init(source(setup + ONE))
    cublas = {"if": "cuda", "then": "libcublas"}
    assert (draft["requirements"]["run"], todos(draft)) == (["jax", "pytorch", "tqdm", cublas], [])
