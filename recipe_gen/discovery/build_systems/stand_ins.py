"""Writes the empty libraries, headers and scripts that a build finds in place of real ones."""

from pathlib import Path

from recipe_gen.discovery import workspace
from recipe_gen.model import toolkits

_EMPTY_ARCHIVE = "!<arch>\n"  # a linker accepts it under any name
_CUDNN_VERSION = "#define CUDNN_MAJOR 9\n#define CUDNN_MINOR 10\n#define CUDNN_PATCHLEVEL 2\n"
_HEADERS = {
    **dict.fromkeys(("cublas_v2.h", "cufft.h", "curand.h", "cusolverDn.h", "cusparse.h"), ""),
    "cudnn.h": _CUDNN_VERSION,
    "cudnn_version.h": _CUDNN_VERSION,
    "nccl.h": "#define NCCL_MAJOR 2\n#define NCCL_MINOR 27\n#define NCCL_PATCH 0\n",
}
_TORCH_LIBRARIES = ("torch", "torch_cpu", "torch_cuda", "torch_python", "c10", "c10_cuda")
_PASS_THROUGH = '#!/bin/sh\ncase ${1:--} in -*) exit 0;; esac\nexec "$@"\n'
_CYTHON = """#!/bin/sh
[ "$1" != -V ] && [ "$1" != --version ] || exec echo Cython version 3.1.0
while [ $# -gt 1 ] && [ "$1" != -o ]; do shift; done
[ $# -lt 2 ] || echo 'int main(void) { return 0; }' > "$2"
"""


def toolkit_folder(scratch: Path) -> Path:
    """The CUDA_HOME that a simulated build script sees."""
    return scratch / workspace.STAND_INS / "cuda"


def prefix_folder(scratch: Path) -> Path:
    """Where the real CMake or meson finds what the real nvcc does not come with."""
    return scratch / "prefix"


def write_executable(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)


def _write_cuda_libraries(folder: Path, *, with_cudart: bool) -> None:
    """The same shared and static libraries that conda-forge has."""
    for library in toolkits.libraries():
        has_static = library.name.startswith(("lib", "cuda-cudart", "cuda-nvrtc"))
        for link in library.links:
            if link == "cudart" and not with_cudart:
                continue
            write_executable(folder / f"lib{link}.so", _EMPTY_ARCHIVE)
            if has_static:
                write_executable(folder / f"lib{link}_static.a", _EMPTY_ARCHIVE)


def write(scratch: Path, python_script: str) -> None:
    toolkit, prefix = toolkit_folder(scratch), prefix_folder(scratch)
    _write_cuda_libraries(toolkit / "lib", with_cudart=True)
    _write_cuda_libraries(prefix / "lib", with_cudart=False)  # the real nvcc has the real one

    for folder in (toolkit, prefix):
        (folder / "lib64").symlink_to("lib")
        for name, text in _HEADERS.items():
            write_executable(folder / "include" / name, text)
        write_executable(folder / "bin/python", python_script)
        write_executable(folder / "bin/python3", python_script)
        write_executable(folder / "bin/cython", _CYTHON)
    for name in _TORCH_LIBRARIES:
        write_executable(toolkit / f"torch/lib/lib{name}.so", _EMPTY_ARCHIVE)
        write_executable(prefix / f"lib/lib{name}.so", _EMPTY_ARCHIVE)

    for name in ("bin/nvcc", "include/cuda.h", "include/cuda_runtime.h", "torch/include/torch.h"):
        write_executable(toolkit / name, "")
    for name in ("ccache", "sccache"):  # or a configure would use this machine's
        write_executable(prefix / "bin" / name, _PASS_THROUGH)
    for name in ("m", "rt", "dl", "pthread"):
        write_executable(prefix / f"libc/lib{name}.a", _EMPTY_ARCHIVE)
