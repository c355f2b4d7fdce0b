"""What torch says on the simulated machine. test_init_torch.py compares it with the real one."""

import os
import shutil
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from packaging.version import InvalidVersion, Version

from . import seen, world

# What other vendors' plug-ins add, so that hasattr() is false.
ABSENT = {
    f"torch.{name}" for name in ("npu", "mlu", "musa", "hpu", "sdaa", "supa", "is_mlu_available")
}


class TorchVersion(str):
    """Compares as a version with text, a tuple or a Version."""

    __slots__ = ()


def _compare(method: str) -> Callable[[str, Any], Any]:
    def compare(self: str, other: Any) -> Any:
        text = ".".join(map(str, other)) if isinstance(other, tuple) else str(other)
        try:
            return getattr(Version(self), method)(Version(text))
        except InvalidVersion:
            return getattr(str, method)(self, other)

    return compare


for _method in ("__lt__", "__le__", "__eq__", "__ge__", "__gt__"):
    setattr(TorchVersion, _method, _compare(_method))


def _always(answer: Any) -> Any:
    return lambda *_, **__: answer


def _of_the_gpu(answer: Any, is_arch: bool = True) -> Any:
    def ask(*_: Any, **__: Any) -> Any:
        if not world["gpu"]:
            raise RuntimeError("Found no NVIDIA driver on your system")
        seen["asked_arch"] = is_arch or seen.get("asked_arch", False)
        return answer

    return ask


def _no_apple_gpu() -> None:
    raise RuntimeError("PyTorch is not linked with support for mps devices")


def _cpp_extension(home: str | None, folder: str) -> dict[str, Any]:
    def arch_flags(_: Any = None) -> list[str]:
        archs = os.environ["TORCH_CUDA_ARCH_LIST"].replace(".", "").split(";")
        return [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]

    halves = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
    return {
        **dict.fromkeys(("ROCM_HOME", "HIP_HOME", "ROCM_VERSION", "CUDNN_HOME", "SYCL_HOME")),
        **dict.fromkeys(("IS_WINDOWS", "IS_MACOS", "IS_HIP_EXTENSION"), False),
        "IS_LINUX": True,
        **{"LIB_EXT": ".so", "CLIB_EXT": ".so", "CLIB_PREFIX": "lib", "SHARED_FLAG": "-shared"},
        "CUDA_HOME": home,
        "COMMON_NVCC_FLAGS": [*(f"-D__CUDA_NO_{n}__" for n in halves), "--expt-relaxed-constexpr"],
        "_find_cuda_home": _always(home),
        "_join_cuda_home": lambda *parts: os.path.join(str(home), *parts),
        "_get_cuda_arch_flags": arch_flags,
        "include_paths": lambda *_, **__: [f"{folder}/include"],
        "library_paths": lambda *_, **__: [f"{folder}/lib"],
        "is_ninja_available": lambda: bool(shutil.which("ninja")),
    }


def modules() -> dict[str, dict[str, Any]]:
    cuda, gpu, folder = world["cuda"], world["gpu"], f"{world['home']}/torch"
    major, minor = gpu or (0, 0)
    version = TorchVersion(f"{world['torch']}.0")
    device = SimpleNamespace(major=major, minor=minor, name="GPU", total_memory=80 * 2**30)
    has, lacks, with_cuda = ({"is_available": _always(x)} for x in (True, False, bool(cuda)))
    is_new_abi = {"_GLIBCXX_USE_CXX11_ABI": True}  # in all of conda-forge's builds
    settings = f"USE_CUDA={'ON' if cuda else 'OFF'}, USE_OPENMP=ON, USE_ROCM=OFF"
    config = _always(f"PyTorch built with:\n  - OpenMP 201511\n  - Build settings: {settings},\n")
    parallel = _always("ATen/Parallel:\nOpenMP 201511\nATen parallel backend: OpenMP\n")
    return {
        "torch": {
            "__version__": version,
            "__file__": f"{folder}/__init__.py",
            "__path__": [folder],
            **dict.fromkeys(("has_cuda", "has_cudnn"), bool(cuda)),
            "has_openmp": True,
            "compiled_with_cxx11_abi": _always(True),
        },
        "torch._C": {
            **is_new_abi,
            "has_openmp": True,
            "_has_cuda": bool(cuda),
            "_parallel_info": parallel,
            "_show_config": config,
        },
        "torch.__config__": {"parallel_info": parallel, "show": config},
        "torch.torch_version": {"TorchVersion": TorchVersion, "__version__": version},
        "torch.version": {
            **dict.fromkeys(("hip", "rocm", "xpu")),
            "cuda": cuda,
            "debug": False,
            "__version__": str(version),
        },
        "torch.accelerator": {"is_available": _always(bool(gpu))},
        "torch.backends.cuda": {"is_built": _always(bool(cuda))},
        "torch.backends.cudnn": {**with_cuda, "version": _always(cuda and 91002)},
        "torch.backends.mps": {**lacks, "is_built": _always(False)},
        "torch.backends.openmp": has,
        "torch.cuda": {
            "is_available": _always(bool(gpu)),
            "device_count": _always(int(bool(gpu))),
            "_is_compiled": _always(bool(cuda)),
            "get_arch_list": lambda: [f"sm_{a.replace('.', '')}" for a in world["archs"] if gpu],
            "current_device": _of_the_gpu(0, is_arch=False),
            "get_device_name": _of_the_gpu("GPU", is_arch=False),
            "is_bf16_supported": _of_the_gpu(True, is_arch=False),
            "get_device_capability": _of_the_gpu((major, minor)),
            "get_device_properties": _of_the_gpu(device),
        },
        "torch.cuda.nccl": {"version": _always((2, 27, 0))},
        "torch.distributed": {**has, "is_nccl_available": _always(bool(cuda))},
        "torch.mps": {**lacks, "current_allocated_memory": _no_apple_gpu},
        "torch.mtia": lacks,
        "torch.xpu": {**lacks, "_is_compiled": _always(False), "device_count": _always(0)},
        "torch.utils": {"cmake_prefix_path": f"{folder}/share/cmake"},
        "torch.utils.cpp_extension": _cpp_extension(cuda and world["home"], folder),
    }
