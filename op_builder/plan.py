"""Turns sources and a target into the text of build.ninja. No I/O."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from op_builder.errors import BuildError
from op_builder.sources import HOPPER, Source
from op_builder.target import Arch, Target
from op_builder.toolchain import Python, Toolchain

# These follow the user's flags, so they win. The kernels rely on IEEE rounding and on NaN.
_HOST = ("-fPIC", "-fvisibility=hidden", "-fno-fast-math")
_CPU = ("-std=c++17", "-O3", "-fopenmp", "-fno-math-errno", "-fno-trapping-math")
_GLUE = ("-std=c++17", "-Os")
# Stripping also drops the names of nvcc's temporary files, which differ from run to run.
_LINK = ("-shared", "-s", "-Wl,--exclude-libs,ALL")


def library(backend: str) -> str:
    return f"lib/libdsops_{backend}.so.0"


def shim(backend: str, python: Python) -> str:
    return f"_{backend}{python.module_suffix}"


def backends(target_backend: str) -> list[str]:
    """A GPU build has the CPU library too, because its users also hold CPU tensors."""
    return list(dict.fromkeys(["cpu", target_backend]))


def _arch_flags(arch: Arch | str) -> tuple[str, ...]:
    return arch.gencode if isinstance(arch, Arch) else (f"--offload-arch={arch}",)


def kernel_flags(backend: str, target: Target) -> tuple[str, ...]:
    if backend == "cpu":
        return _CPU
    archs = dict.fromkeys(flag for arch in target.archs for flag in _arch_flags(arch))
    return "-std=c++17", "-O3", *archs


def has_hopper_kernels(target: Target, tools: Toolchain) -> bool:
    """They need clusters and early launches, as the library has them from CUDA 12.3 on."""
    if tools.gpu is None or target.backend != "cuda":
        return False
    is_for_hopper = any(str(arch).startswith("9.0") for arch in target.archs)
    return is_for_hopper and tuple(map(int, tools.gpu.version.split("."))) >= (12, 3)


def rounding(backend: str, exact: bool) -> str:
    if backend == "cuda":
        return f"--fmad={str(not exact).lower()}"
    return "-ffp-contract=off" if exact else "-ffp-contract=fast"


def _command(*words: str) -> str:
    """Words that reach the program unchanged, through ninja and then the shell."""
    for word in words:
        if "\n" in word or "\r" in word:
            raise BuildError(f"ninja cannot pass a line break in a path or flag: {word!r}")
    return shlex.join(words).replace("$", "$$")


def _compile(backend: str, source: str, *command: str) -> tuple[str, str]:
    # One object per (backend, source): libraries never share a file, so they build in parallel.
    output = f"objects/{backend}/{source}.o"
    return output, f"build {output}: compile csrc/{source}\n  compiler = {_command(*command)}\n"


def _link(output: str, inputs: Iterable[str], linker: Iterable[str], *libraries: str) -> str:
    return (
        f"build {output}: link {' '.join(inputs)}\n"
        f"  linker = {_command(*linker, *_LINK)}\n"
        f"  libraries = {_command(*libraries)}\n"
    )


def _nvcc(nvcc: str, target: Target, tools: Toolchain) -> tuple[str, ...]:
    # nvcc splits these at commas, and its embedded device code does not survive LTO.
    host = (*tools.cxx[1:], *target.cxx_flags, *_HOST, "-fno-lto")
    passed = ("-Xcompiler=" + shlex.quote(flag).replace(",", "\\,") for flag in host)
    return *tools.launcher, nvcc, "-x", "cu", "-ccbin", tools.cxx[0], *passed


def _hipcc(hipcc: str, target: Target, tools: Toolchain) -> tuple[str, ...]:
    # Hardening flags such as -fstack-protector have no meaning on a GPU, and break its code.
    flags = (flag for flag in target.cxx_flags if not flag.startswith(("-flto", "-ffat-lto", "-g")))
    host = (w for f in flags for w in (("-Xarch_host", f) if f.startswith(("-f", "-m")) else (f,)))
    return "env", "HIP_PLATFORM=amd", *tools.launcher, hipcc, "-x", "hip", *host, *_HOST


def _cxx(backend: str, target: Target, tools: Toolchain) -> tuple[str, ...]:
    defines = [f"-DDSOPS_RUN=dsops_{backend}_run", *["-DDSOPS_CPU"] * (backend == "cpu")]
    return *tools.launcher, *tools.cxx, "-Icsrc", *defines, *target.cxx_flags, *_HOST


def library_steps(
    backend: str, sources: Iterable[Source], target: Target, tools: Toolchain
) -> list[str]:
    cxx, is_cpu = _cxx(backend, target, tools), backend == "cpu"
    compiler, libraries = cxx, ["-fopenmp"]
    if not is_cpu and tools.gpu:
        driver = (_nvcc if backend == "cuda" else _hipcc)(tools.gpu.compiler, target, tools)
        compiler, libraries = (*driver, "-Icsrc", *target.gpu_flags), list(tools.gpu.libraries)
    kernels = []
    if not is_cpu and has_hopper_kernels(target, tools):
        only_hopper = replace(target, archs=(Arch(9, 0, "a", ptx=False),))
        kernels.append(_compile(backend, HOPPER, *compiler, *kernel_flags(backend, only_hopper)))
        compiler += ("-DDSOPS_HAS_HOPPER_KERNELS",)
    compiler += kernel_flags(backend, target)
    for source in sources:
        file = source.cpu if is_cpu else source.gpu
        kernels.append(_compile(backend, file, *compiler, rounding(backend, source.exact)))
    api = (_compile(backend, f"api/{name}.cpp", *cxx, *_GLUE) for name in ("args", "run"))
    objects = dict([*kernels, *api])
    # Every backend's library has the same names for its ops, and each must call its own.
    own = ("-Wl,-Bsymbolic", f"-Wl,-soname,{Path(library(backend)).name}")
    linker = (*tools.cxx, *target.link_flags, *own)
    return [*objects.values(), _link(library(backend), objects, linker, *libraries)]


def shim_steps(
    backend: str, prefix: Path | None, target: Target, tools: Toolchain, python: Python
) -> list[str]:
    """The shim links the library in `prefix`, or else the one that is built beside it."""
    flags = [f"-DDSOPS_MODULE=_{backend}", *(f"-isystem{path}" for path in python.includes)]
    output, step = _compile(backend, "api/shim.cpp", *_cxx(backend, target, tools), *_GLUE, *flags)
    # First, so that no other libdsops on the user's own search path is taken for it.
    search = ("-Xlinker", "-rpath", "-Xlinker", f"{prefix or '$ORIGIN'}/lib")
    linker = (*tools.cxx, *search, *target.link_flags)
    if prefix:
        return [
            step,
            _link(shim(backend, python), [output], linker, str(prefix / library(backend))),
        ]
    return [step, _link(shim(backend, python), [output, library(backend)], linker)]


_RULES = """\
ninja_required_version = 1.10

rule compile
  command = $compiler -MD -MF $out.d -c $in -o $out
  description = Compiling $out
  depfile = $out.d
  deps = gcc

rule link
  command = $linker $in $libraries -o $out
  description = Linking $out
"""


def ninja_text(steps: Iterable[str]) -> str:
    """Sources are named through `csrc`, a link beside the file, so no checkout path gets in."""
    return "\n".join([_RULES, *steps])
