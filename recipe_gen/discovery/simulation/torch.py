"""The stand-in for torch. test_init_torch.py compares its answers with those of the real one."""

import os
import shutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from packaging.version import InvalidVersion, Version

from . import state

# The attributes of each module, by the module's name.
Modules = dict[str, dict[str, Any]]

# What other vendors' plug-ins add to torch. hasattr() has to be false for these.
ABSENT = {
    f"torch.{name}" for name in ("npu", "mlu", "musa", "hpu", "sdaa", "supa", "is_mlu_available")
}
_CUDNN_VERSION = 91002
_COMMON_NVCC_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
)


def _version_comparison(method: str) -> Callable[[str, Any], Any]:
    def compare(self: str, other: Any) -> Any:
        text = ".".join(map(str, other)) if isinstance(other, tuple) else str(other)
        try:
            return getattr(Version(self), method)(Version(text))
        except InvalidVersion:
            return getattr(str, method)(self, other)

    return compare


class TorchVersion(str):
    """Compares as a version with text, a tuple or a Version."""

    __slots__ = ()


for _method in ("__lt__", "__le__", "__eq__", "__ge__", "__gt__"):
    setattr(TorchVersion, _method, _version_comparison(_method))


def _returns(answer: object) -> Callable[..., object]:
    return lambda *_, **__: answer


def _gpu_query(answer: object, *, reveals_arch: bool = False) -> Callable[..., object]:
    def query(*_: Any, **__: Any) -> object:
        if not state.request.gpu:
            raise RuntimeError("Found no NVIDIA driver on your system")
        if reveals_arch:
            state.report.asked_for_arch = True
        return answer

    return query


def _no_apple_gpu() -> None:
    raise RuntimeError("PyTorch is not linked with support for mps devices")


def _arch_flags(_: Any = None) -> list[str]:
    codes = os.environ["TORCH_CUDA_ARCH_LIST"].replace(".", "").split(";")
    return [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]


def _cpp_extension(torch_folder: str) -> dict[str, Any]:
    cuda_home = state.request.toolkit_folder if state.request.cuda else None
    return {
        **dict.fromkeys(("ROCM_HOME", "HIP_HOME", "ROCM_VERSION", "CUDNN_HOME", "SYCL_HOME"), None),
        **dict.fromkeys(("IS_WINDOWS", "IS_MACOS", "IS_HIP_EXTENSION"), False),
        "IS_LINUX": True,
        "LIB_EXT": ".so",
        "CLIB_EXT": ".so",
        "CLIB_PREFIX": "lib",
        "SHARED_FLAG": "-shared",
        "CUDA_HOME": cuda_home,
        "COMMON_NVCC_FLAGS": list(_COMMON_NVCC_FLAGS),
        "_find_cuda_home": _returns(cuda_home),
        "_join_cuda_home": lambda *parts: os.path.join(str(cuda_home), *parts),
        "_get_cuda_arch_flags": _arch_flags,
        "include_paths": lambda *_, **__: [f"{torch_folder}/include"],
        "library_paths": lambda *_, **__: [f"{torch_folder}/lib"],
        "is_ninja_available": lambda: bool(shutil.which("ninja")),
    }


def _build_configuration(torch_folder: str) -> Modules:
    """The modules that say how torch was built."""
    has_cuda = bool(state.request.cuda)
    version = TorchVersion(f"{state.request.torch}.0")
    settings = f"USE_CUDA={'ON' if has_cuda else 'OFF'}, USE_OPENMP=ON, USE_ROCM=OFF"
    config = _returns(f"PyTorch built with:\n  - OpenMP 201511\n  - Build settings: {settings},\n")
    parallel_info = _returns("ATen/Parallel:\nOpenMP 201511\nATen parallel backend: OpenMP\n")
    return {
        "torch": {
            "__version__": version,
            "__file__": f"{torch_folder}/__init__.py",
            "__path__": [torch_folder],
            "has_cuda": has_cuda,
            "has_cudnn": has_cuda,
            "has_openmp": True,
            "compiled_with_cxx11_abi": _returns(True),
        },
        "torch._C": {
            "_GLIBCXX_USE_CXX11_ABI": True,  # in all of conda-forge's builds
            "has_openmp": True,
            "_has_cuda": has_cuda,
            "_parallel_info": parallel_info,
            "_show_config": config,
        },
        "torch.__config__": {"parallel_info": parallel_info, "show": config},
        "torch.torch_version": {"TorchVersion": TorchVersion, "__version__": version},
        "torch.version": {
            **dict.fromkeys(("hip", "rocm", "xpu"), None),
            "cuda": state.request.cuda,
            "debug": False,
            "__version__": str(version),
        },
        "torch.backends.cuda": {"is_built": _returns(has_cuda)},
        "torch.backends.cudnn": {
            "is_available": _returns(has_cuda),
            "version": _returns(_CUDNN_VERSION if has_cuda else None),
        },
        "torch.backends.mps": {"is_available": _returns(False), "is_built": _returns(False)},
        "torch.backends.openmp": {"is_available": _returns(True)},
        "torch.cuda.nccl": {"version": _returns((2, 27, 0))},
        "torch.distributed": {
            "is_available": _returns(True),
            "is_nccl_available": _returns(has_cuda),
        },
    }


def _devices() -> Modules:
    """The modules that say which GPUs the machine has."""
    has_gpu = bool(state.request.gpu)
    major, minor = state.request.gpu or (0, 0)
    properties = SimpleNamespace(major=major, minor=minor, name="GPU", total_memory=80 * 2**30)
    arch_list = [f"sm_{code}" for code in state.request.arch_codes] if has_gpu else []
    return {
        "torch.accelerator": {"is_available": _returns(has_gpu)},
        "torch.cuda": {
            "is_available": _returns(has_gpu),
            "device_count": _returns(1 if has_gpu else 0),
            "_is_compiled": _returns(bool(state.request.cuda)),
            "get_arch_list": arch_list.copy,
            "current_device": _gpu_query(0),
            "get_device_name": _gpu_query("GPU"),
            "is_bf16_supported": _gpu_query(True),
            "get_device_capability": _gpu_query((major, minor), reveals_arch=True),
            "get_device_properties": _gpu_query(properties, reveals_arch=True),
        },
        "torch.mps": {"is_available": _returns(False), "current_allocated_memory": _no_apple_gpu},
        "torch.mtia": {"is_available": _returns(False)},
        "torch.xpu": {
            "is_available": _returns(False),
            "_is_compiled": _returns(False),
            "device_count": _returns(0),
        },
    }


def modules() -> Modules:
    torch_folder = f"{state.request.toolkit_folder}/torch"
    return {
        **_build_configuration(torch_folder),
        **_devices(),
        "torch.utils": {"cmake_prefix_path": f"{torch_folder}/share/cmake"},
        "torch.utils.cpp_extension": _cpp_extension(torch_folder),
    }
