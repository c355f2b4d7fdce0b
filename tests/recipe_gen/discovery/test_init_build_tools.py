"""`init`, on tiny projects that the real CMake or meson configures."""

import json
import os
import shutil

import pytest

from drafts import todos
from recipe_gen.discovery import drafting
from recipe_gen.discovery.workspace import Limits
from support import HOSTILE

START = "cmake_minimum_required(VERSION 3.24)\nproject(ops CXX)\nfind_package(pybind11 REQUIRED)\n"
OPTIONAL = """\
option(OPS_CUDA_TESTS "" OFF)
option(OPS_USE_CUDA "" OFF)
pybind11_add_module(_core bind.cpp)
if(OPS_USE_CUDA)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_library(kernels STATIC kernel.cu)
  target_link_libraries(_core PRIVATE kernels CUDA::cublas)
endif()
"""
ALWAYS = "enable_language(CUDA)\npybind11_add_module(_core bind.cpp kernel.cu)\n"
INSTALL = "install(TARGETS _core DESTINATION my_ops)\n"
BIND = 'PYBIND11_MODULE(_core, m) { m.def("scale", &scale); }\n'
CORE = {"name": "my_ops._core", "functions": ["scale"]}
ABOUT = 'name="my-ops", version="2", description="Ops", url="http://o.example", packages=["my_ops"]'


def pyproject(backend, requirement, summary="Ops"):
    return (
        f'[build-system]\nrequires = ["{requirement}"]\nbuild-backend = "{backend}"\n'
        f'[project]\nname = "my-ops"\nversion = "2"\ndescription = {json.dumps(summary)}\n'
        'urls.home = "http://o.example"\n'
    )


@pytest.fixture
def cmake(source):
    def write(script, summary="Ops", **more):
        files = {"CMakeLists.txt": START + script, "bind.cpp": BIND}
        if "setup.py" not in more:
            backend = "scikit_build_core.build"
            files["pyproject.toml"] = pyproject(backend, "scikit-build-core", summary)
        return source(None, **files | more)

    return write


def test_the_option_the_libraries_and_the_module(cmake, init):
    more = {
        "third/CMakeLists.txt": "add_library(unused SHARED ../library.cpp)\ninstall(TARGETS unused)"
    }
    script = "find_package(Eigen3 REQUIRED)\nadd_subdirectory(third EXCLUDE_FROM_ALL)\n"
    draft = init(cmake(script + OPTIONAL + INSTALL, HOSTILE + "\n[x]", **more))
    assert draft["package"]["summary"] == HOSTILE + "\n[x]"
    assert (draft["modules"], todos(draft)) == ([CORE], [])
    assert draft["build"]["cmake-args"] == [{"if": "cuda", "then": "-DOPS_USE_CUDA=ON"}]
    assert draft["matrix"]["cuda"][0] == "none"
    assert draft["forcing"]["parts"] == ["compilers"]
    requirements = draft["requirements"]
    assert ("cmake" in requirements["build"], requirements["links-torch"]) == (True, False)
    assert requirements["host"] == ["eigen", "pybind11", "scikit-build-core"]
    assert {"libcublas", "libcurand"} <= set(requirements["cuda-libraries"])


@pytest.mark.long
def test_a_configure_that_may_ask_for_the_gpu_has_it_answered(cmake, init):
    script = "execute_process(COMMAND sh find-archs.sh OUTPUT_VARIABLE archs)\n"
    draft = init(cmake(script + ALWAYS + INSTALL))
    assert draft["forcing"]["parts"] == ["compilers", "gpu-probes"]
    assert "# gpu-probes: the configure step may ask for a GPU" in draft["text"]


@pytest.mark.slow
def test_a_configure_that_uses_any_nvcc_has_it_hidden(cmake, init):
    script = 'if(EXISTS "${CMAKE_CUDA_COMPILER}")\n  set(OPS_USE_CUDA ON)\nendif()\n'
    draft = init(cmake(script + OPTIONAL + INSTALL))
    assert draft["matrix"]["cuda"][0] == "none"
    assert draft["forcing"]["parts"] == ["compilers", "gpu-probes"]
    assert "# gpu-probes: the project uses any nvcc that it finds" in draft["text"]


@pytest.mark.slow
def test_kernels_that_are_embedded_as_data_get_a_todo(cmake, init):
    script = """\
enable_language(CUDA)
add_library(ptx OBJECT kernel.cu)
set_target_properties(ptx PROPERTIES CUDA_PTX_COMPILATION ON)
pybind11_add_module(_core bind.cpp)
add_dependencies(_core ptx)
target_link_libraries(_core PRIVATE cuda)
"""
    (todo,) = todos(init(cmake(script + INSTALL)))
    assert todo.endswith("nothing checks which GPUs these are built for: kernel.cu")


def test_a_download_stays_off_and_is_reported(cmake, init):
    script = """\
include(FetchContent)
FetchContent_Declare(helper URL http://127.0.0.1:1/helper.tgz)
FetchContent_MakeAvailable(helper)
helper_setup()
"""
    draft = init(cmake(script + ALWAYS + INSTALL))
    assert "CMakeLists.txt:5 http://127.0.0.1:1/helper.tgz" in todos(draft)[0]
    assert draft["modules"] == [CORE | {"variants": "cuda"}]
    assert "none" not in draft["matrix"]["cuda"]


@pytest.mark.slow
def test_a_download_that_cannot_be_turned_off_fails_and_is_reported(cmake, init):
    script = "include(FetchContent)\nFetchContent_Populate(helper URL http://127.0.0.1:1/h.tgz)\n"
    draft = init(cmake(script + ALWAYS + INSTALL))
    assert "CMakeLists.txt:5 http://127.0.0.1:1/h.tgz" in todos(draft)[0]


@pytest.mark.slow
def test_an_option_against_a_download_is_set(cmake, init):
    script = """\
option(USE_SYSTEM_FMT "" OFF)
if(USE_SYSTEM_FMT)
  find_package(fmt REQUIRED)
else()
  include(FetchContent)
  FetchContent_Declare(fmt URL http://127.0.0.1:1/fmt.tgz)
  FetchContent_MakeAvailable(fmt)
endif()
"""
    draft = init(cmake(script + ALWAYS + INSTALL))
    assert (draft["build"]["cmake-args"], todos(draft)) == (["-DUSE_SYSTEM_FMT=ON"], [])
    assert "fmt" in draft["requirements"]["host"]


@pytest.mark.slow
def test_a_required_package_that_this_machine_has_is_required(cmake, init):
    script = """\
set(ZLIB_INCLUDE_DIR ${CMAKE_SOURCE_DIR})
set(ZLIB_LIBRARY ${CMAKE_SOURCE_DIR}/libinstalled.so)
find_package(ZLIB REQUIRED)
"""
    draft = init(cmake(script + ALWAYS + INSTALL, **{"libinstalled.so": ""}))
    assert "zlib" in draft["requirements"]["host"]


@pytest.mark.slow
def test_a_package_that_spares_a_download_is_required(cmake, init):
    script = """\
find_package(spdlog QUIET)
if(NOT spdlog_FOUND)
  include(FetchContent)
  FetchContent_Declare(log URL http://127.0.0.1:1/spdlog.tgz)
  FetchContent_MakeAvailable(log)
endif()
"""
    draft = init(cmake(script + ALWAYS + INSTALL))
    assert ("spdlog" in draft["requirements"]["host"], todos(draft)) == (True, [])


@pytest.mark.slow
def test_a_library_installed_as_a_renamed_file(cmake, init):
    script = """\
enable_language(CUDA)
add_library(ops SHARED kernel.cu)
set_target_properties(ops PROPERTIES VERSION 1.2)
install(FILES $<TARGET_FILE:ops> DESTINATION my_ops/lib RENAME libops.so)
"""
    (module,) = init(cmake(script))["modules"]
    assert module["file"] == "lib/python3*/site-packages/my_ops/lib/libops.so"


@pytest.mark.long
def test_a_loop_does_not_fill_the_disk(cmake, init, monkeypatch):
    monkeypatch.setattr(drafting, "LIMITS", Limits(trace_bytes=2**25))
    script = """\
function(embed)
  string(REPEAT x 100000 text)
  while(text)
    string(LENGTH ${text} length)
  endwhile()
endfunction()
embed()
"""
    draft = init(cmake(script + ALWAYS + INSTALL))
    assert "CMakeLists.txt:10 (too long to trace)" in todos(draft)[0]
    assert draft["modules"][0]["name"] == "my_ops._core"


def test_scikit_build(cmake, init):
    draft = init(
        cmake(ALWAYS + INSTALL, **{"setup.py": f"from skbuild import setup\nsetup({ABOUT})"})
    )
    assert (draft["modules"], todos(draft)) == ([CORE | {"variants": "cuda"}], [])
    assert "scikit-build" in draft["requirements"]["host"]


@pytest.mark.slow
def test_a_script_that_runs_cmake_and_passes_on_no_option(cmake, init):
    setup = f"""\
import os, subprocess
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
class Build(build_ext):
    def build_extension(self, extension):
        folder = os.path.abspath(os.path.dirname(self.get_ext_fullpath(extension.name)))
        output = "-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=" + folder
        subprocess.check_call(["cmake", "-S", ".", "-B", self.build_temp, output])
        subprocess.check_call(["cmake", "--build", self.build_temp])
setup({ABOUT}, ext_modules=[Extension("my_ops._core", [])], cmdclass=dict(build_ext=Build))
"""
    draft = init(cmake(OPTIONAL, **{"setup.py": setup}))
    assert (draft["modules"], todos(draft)) == ([CORE], [])
    assert "set(OPS_USE_CUDA ON" in draft["build"]["before"][0]["then"][0]


def test_with_no_cmake_it_says_what_that_would_add(cmake, init, monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    os.symlink(shutil.which("nvcc"), tmp_path / "bin/nvcc")
    os.symlink(shutil.which("ninja"), tmp_path / "bin/ninja")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    draft = init(cmake("set(CMAKE_CUDA_ARCHITECTURES native)\n" + ALWAYS + INSTALL))
    assert "With cmake installed, `init` would ask cmake for the modules" in todos(draft)[0]
    assert draft["modules"][0]["name"] == "my_ops._core"
    assert "cmake" in draft["requirements"]["build"]
    assert "CMakeLists.txt:4 asks about the GPU" in draft["text"]


def test_meson(source, init):
    script = """\
project('ops', 'cpp')
python = import('python').find_installation(pure: false)
sources = ['bind.cpp']
deps = [dependency('pybind11'), dependency('gsl')]
if get_option('cuda').enabled()
  add_languages('cuda', native: false)
  sources += 'kernel.cu'
  deps += dependency('cuda', modules: ['cufft'], static: false)
endif
python.extension_module('_core', sources, dependencies: deps, install: true, subdir: 'my_ops')
"""
    files = {
        "meson.build": script,
        "meson.options": "option('cuda', type: 'feature', value: 'disabled')\n",
        "pyproject.toml": pyproject("mesonpy", "meson-python"),
        "bind.cpp": BIND,
    }
    draft = init(source(None, **files))
    assert (draft["modules"], todos(draft)) == ([CORE], [])
    assert draft["build"]["config-settings"] == [
        {"if": "cuda", "then": "setup-args=-Dcuda=enabled"}
    ]
    requirements = draft["requirements"]
    assert requirements["host"] == ["gsl", "meson-python", "pybind11"]
    assert requirements["build"][:3] == ["meson", "ninja", "pkg-config"]
    assert "libcufft-dev" in requirements["build"][3]["then"]
    assert {"cuda-cudart", "libcufft"} <= set(requirements["cuda-libraries"])
