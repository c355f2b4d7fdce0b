"""Small libraries, right and sabotaged, with what happens to each on an H100.

Each exports run(), which launches its kernels and gives 0 if they all did their work.
`python specimens.py LIBRARY` is that launch, as an exit code.
"""

import ctypes
import subprocess
import sys

SOURCE = r"""
#include <cassert>
#include <cstdio>
#ifndef WHERE
#define WHERE 1
#endif
#ifndef OTHERWISE
#define OTHERWISE
#endif
#ifndef EXISTS
#define EXISTS 1
#endif
#ifdef ELSEWHERE
extern __device__ int one();
#else
static __device__ int one() { return 1; }
#endif
#if !defined(__CUDA_ARCH__) || EXISTS
__global__ void KERNEL(int* x) {
#if WHERE
  *x = one();
#else
  OTHERWISE;
#endif
}
#endif
extern "C" int LAUNCH() {
  int *x, got = 0;
  cudaMalloc(&x, sizeof got);
  cudaMemset(x, 0, sizeof got);
#ifndef __CUDA_ARCH__
  KERNEL<<<1, 1>>>(x);
#endif
  return cudaGetLastError() || cudaMemcpy(&got, x, sizeof got, cudaMemcpyDeviceToHost) || got != 1;
}
"""
FILES = {
    "a.cu": f"#define KERNEL first_kernel\n#define LAUNCH first\n{SOURCE}",
    "b.cu": f"#define KERNEL second_kernel\n#define LAUNCH second\n{SOURCE}",
    "one.cu": "__device__ int one() { return 1; }\n",
    "run.c": "int first(void), second(void) __attribute__((weak));\n"
    "int run(void) { return first() || (second && second()); }\n",
}


def codes(text):
    """nvcc's flags for targets such as "sm_80 compute_90"."""
    return " ".join(f"-gencode=arch=compute_{t.partition('_')[2]},code={t}" for t in text.split())


def whole(targets, flags=""):
    """One file, compiled and linked in one call."""
    return [f"-shared a.cu {codes(targets)} {flags}"]


def emptied(targets, where, otherwise=""):
    """The kernel works only where the condition holds."""
    return whole(targets, f"'-DWHERE={where}' '-DOTHERWISE={otherwise}'")


def relocatable(compiled, linked, flags=""):
    """A kernel that calls a device function in another file."""
    return [f"-dc -DELSEWHERE a.cu one.cu {codes(compiled)}", f"-shared a.o one.o {flags} {linked}"]


def two(first, second, link="", how=("-c", "-c")):
    """Two files with a kernel each, compiled for different targets."""
    compiles = [f"{how[0]} a.cu {codes(first)}", f"{how[1]} b.cu {codes(second)}"]
    return [*compiles, f"-shared a.o b.o {link}"]


HOPPER = "__CUDA_ARCH__ == 900"
AFTER = "__CUDA_ARCH__ > 900"
BEFORE = "__CUDA_ARCH__ < 900"
SPECIFIC = "__CUDA_ARCH_FEAT_SM90_ALL"
NATIVE, PTX, FAILS = "native", "PTX only", "fails"

# Each one's verdict for 9.0, and the nvcc calls that build it.
SPECIMENS = {
    "plain": (NATIVE, whole("sm_90")),
    "plain-many": (NATIVE, whole("sm_80 sm_90 sm_100 compute_100")),
    "plain-older": (FAILS, whole("sm_80 sm_89")),
    "plain-newer": (FAILS, whole("sm_100 compute_100")),
    "zstd": (NATIVE, whole("sm_90", "-Xfatbin=-compress-all")),
    "lz4": (NATIVE, whole("sm_90", "-Xfatbin=-compress-all --compress-mode=speed")),
    "debug": (NATIVE, whole("sm_90", "-G")),
    "a": (NATIVE, whole("sm_90a")),
    "a-newer": (FAILS, whole("sm_100a compute_100a")),
    "a-after-plain": (NATIVE, emptied("sm_90 sm_90a", SPECIFIC)),
    "a-before-plain": (NATIVE, emptied("sm_90a sm_90", SPECIFIC)),
    "a-emptied-beside-plain": (FAILS, emptied("sm_90 sm_90a", f"!{SPECIFIC}")),
    "a-needed-and-missing": (FAILS, emptied("sm_90", SPECIFIC)),
    "a-ptx": (PTX, whole("compute_90a")),
    "a-ptx-beside-plain-ptx": (PTX, emptied("compute_90 compute_90a", SPECIFIC)),
    "a-ptx-beside-plain": (FAILS, emptied("sm_90 compute_90a", SPECIFIC)),
    "f-newer": (FAILS, whole("sm_100f compute_100f")),
    "ptx": (PTX, whole("compute_90")),
    "ptx-older": (PTX, whole("sm_80 compute_80")),
    "ptx-older-emptied": (FAILS, emptied("compute_80 sm_100", AFTER)),
    "ptx-nearest": (PTX, emptied("compute_75 compute_89", "__CUDA_ARCH__ == 890")),
    "ptx-nearest-emptied": (FAILS, emptied("compute_75 compute_89", "__CUDA_ARCH__ == 750")),
    "ptx-trap": (FAILS, emptied("compute_80", HOPPER, "__trap()")),
    "emptied": (FAILS, emptied("sm_80 sm_90", BEFORE)),
    "emptied-elsewhere": (NATIVE, emptied("sm_80 sm_90", HOPPER)),
    "emptied-everywhere": (FAILS, emptied("sm_80 sm_90", AFTER)),
    "emptied-beside-ptx": (FAILS, emptied("compute_80 sm_90", BEFORE)),
    "emptied-trap": (FAILS, emptied("sm_90 sm_100", AFTER, "__trap()")),
    "emptied-assert": (FAILS, emptied("sm_90", AFTER, "assert(0)")),
    "emptied-printf": (FAILS, emptied("sm_90 sm_100", AFTER, "printf(__func__)")),
    "emptied-lz4": (
        FAILS,
        whole("sm_90", "-DWHERE=0 -Xfatbin=-compress-all --compress-mode=speed"),
    ),
    "emptied-debug": (FAILS, whole("sm_90", "-DWHERE=0 -G")),
    "absent": (FAILS, whole("sm_90 sm_100", f"'-DEXISTS={AFTER}'")),
    "absent-elsewhere": (NATIVE, whole("sm_80 sm_90", f"'-DEXISTS={HOPPER}'")),
    "two": (NATIVE, two("sm_90", "sm_80 sm_90a")),
    "two-one-short": (FAILS, two("sm_90", "sm_80", codes("sm_90"))),
    "two-one-ptx": (PTX, two("sm_90", "compute_80")),
    "rdc": (NATIVE, relocatable("sm_80 sm_90", codes("sm_80 sm_90"))),
    "rdc-a": (NATIVE, relocatable("sm_90a", codes("sm_90a"))),
    "rdc-a-linked-plain": (NATIVE, relocatable("sm_90a", codes("sm_90"))),
    "rdc-older": (FAILS, relocatable("sm_80", codes("sm_80"))),
    "rdc-older-ptx": (PTX, relocatable("sm_80 compute_80", codes("sm_80 compute_80"))),
    "rdc-older-ptx-unnamed": (PTX, relocatable("sm_80 compute_80", codes("sm_80"))),
    "rdc-ptx-alone": (PTX, relocatable("compute_80", codes("compute_80"))),
    "rdc-linked-from-ptx": (NATIVE, relocatable("compute_80", codes("sm_90"))),
    "rdc-linked-for-fewer": (NATIVE, relocatable("sm_80 sm_90", codes("sm_80"))),
    "rdc-linked-for-default": (NATIVE, relocatable("sm_80 sm_90", "")),
    "rdc-linked-for-more": (FAILS, relocatable("sm_80", codes("sm_80 sm_90"))),
    "rdc-linked-for-more-ptx": (NATIVE, relocatable("sm_80 compute_80", codes("sm_80 sm_90"))),
    "rdc-unlinked": (FAILS, relocatable("sm_90", codes("sm_90"), "--no-device-link")),
    "rdc-one-linked-for-default": (NATIVE, two("sm_90", "sm_90", "", ("-c", "-dc"))),
    "rdc-one-short": (FAILS, two("sm_80 sm_90", "sm_80", codes("sm_80 sm_90"), ("-dc", "-dc"))),
    "rdc-one-dropped": (FAILS, two("sm_90", "sm_80", codes("sm_90"), ("-dc", "-dc"))),
    "rdc-one-without-ptx": (
        FAILS,
        two("sm_80 compute_80", "sm_80", codes("sm_80"), ("-dc", "-dc")),
    ),
    "rdc-one-unlinked": (FAILS, two("sm_90", "sm_90", "--no-device-link", ("-c", "-dc"))),
}


def build(name, folder):
    folder.mkdir()
    for file, text in FILES.items():
        (folder / file).write_text(text)
    *compiles, link = SPECIMENS[name][1]
    for call in (*compiles, f"{link} run.c -o {name}.so"):
        subprocess.run(f"nvcc -w -Xcompiler=-fPIC {call}", shell=True, cwd=folder, check=True)
    return folder / f"{name}.so"


if __name__ == "__main__":
    sys.exit(ctypes.CDLL(sys.argv[1]).run())
