"""Drawn builds with the real nvcc, plain and forced. cuobjdump is the judge of both."""

import collections
import concurrent.futures
import json
import os
import random
import re

import pytest

from support import recipe_gen, run

GPUS = {75: "T4", 80: "A100", 89: "RTX 4090", 90: "H100", 100: "B200", 120: "RTX 5090"}
LATER = 990  # a GPU that only portable PTX reaches
ARCHS = ["75", "80", "86", "87", "90", "90a", "100", "100a", "100f", "103", "120", "120a", "120f"]
ASKED = ["7.5", "8.0", "8.6", "8.9", "9.0", "9.0a", "10.0", "10.3", "12.0", "12.1"]
NONE, PTX_ONLY, NATIVE = range(3)  # how a GPU is supported, from worst to best
KERNELS = {"first", "second"}
SOURCE = """
#if defined(__CUDA_ARCH__) && ({refuses})
#error not for this arch
#endif
extern "C" __global__ void {name}(int* x) {{ *x = {value}; }}
void launch_{name}(int* x) {{ {name}<<<1, 1>>>(x); }}
"""
# $1 and $2 are each file's arch flags, and $3 is the link's.
SHAPES = {
    "one call": "nvcc $1 -shared a.cu b.cu",
    "nvcc links": "nvcc $1 -c a.cu; nvcc $2 --compile b.cu; nvcc $3 -shared a.o b.o",
    "the host links": "nvcc $1 -c a.cu; nvcc $2 -x cu -c b.cu; ${CXX:-g++} -shared a.o b.o",
    "an archive": "nvcc $1 -lib a.cu -o a.a; nvcc $2 -c b.cu; nvcc $3 -shared b.o a.a "
    "-Xlinker -u,_Z12launch_firstPi",
    "options files": 'echo "$1" > a.rsp; echo "-optf a.rsp -c" > b.rsp; '
    "nvcc --options-file=b.rsp a.cu b.cu; nvcc -optf a.rsp -shared a.o b.o",
    "a variable": 'NVCC_APPEND_FLAGS="$1" nvcc -shared a.cu b.cu',
    "rdc in one call": "nvcc $1 -rdc=true -shared a.cu b.cu",
    "rdc": "nvcc $1 -dc a.cu; nvcc $1 -rdc true -c b.cu; nvcc $3 -shared a.o b.o",
    "rdc with a device link": "nvcc $1 --device-c a.cu b.cu; nvcc $1 -dlink a.o b.o -o d.o; "
    "${CXX:-g++} -shared a.o b.o d.o",
    "lto in one call": "nvcc $1 -dlto -shared a.cu b.cu",
    "lto": "nvcc $1 -dlto -dc a.cu b.cu; nvcc $1 -dlto -shared a.o b.o",
    "lto by code": "nvcc ${1//code=sm/code=lto} -dc a.cu b.cu; nvcc $1 -dlto -shared a.o b.o",
}


def arch_flags(rng, shape):
    """Flags, with the archs that they name."""
    drawn = {*rng.sample(ARCHS, rng.choice([1, 1, 2, 3])), *rng.choice([[], ["75"], ["80"]])}
    archs = sorted(sorted(drawn), key=number)
    one = archs[0]
    single = [f"-arch=sm_{one}", f"--gpu-architecture sm_{one}"]
    if shape in ("lto", "lto in one call"):
        return rng.choice(single), [one]
    if shape == "lto by code":
        return " ".join(f"-gencode=arch=compute_{a},code=sm_{a}" for a in archs), archs
    single += [f"-arch=compute_{one}", f"-arch compute_{one} -code sm_{one}"]
    if (draw := rng.random()) < 0.4:
        return ("", []) if draw < 0.1 else (rng.choice(single), [one])
    codes = ["sm_{0}", "sm_{0}", "[sm_{0},compute_{0}]", "compute_{0}"]
    names = ["-gencode ", "-gencode=", "--generate-code="]
    flags = (
        f"{rng.choice(names)}arch=compute_{a},code={rng.choice(codes).format(a)}" for a in archs
    )
    return " ".join(flags), archs


def number(arch):
    return int(re.sub(r"\D", "", arch))


def source(rng, name, archs, value):
    """It may refuse the archs below its flags, or all but `a` code where they have only that."""
    refusals = ["0", f"__CUDA_ARCH__ < {min(map(number, archs), default=0)}0"]
    if "90a" in archs and "90" not in archs:
        refusals.append("__CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)")
    text = SOURCE.format(name=name, value=value, refuses=rng.choice(refusals))
    return f"extern __device__ int one();{text}"


def kernel_targets(library):
    """Each kernel's targets, as cuobjdump lists them."""
    targets = collections.defaultdict(set)
    listing = run("cuobjdump", "-all", "-symbols", "-ptx", library, check=False).stdout
    for entry in listing.split("\nFatbin ")[1:]:
        arch = re.search(r"(?:\n\.target |(?<=^elf )(?s:.*?)arch = )sm_(\w+)", entry)
        for kernel in re.findall(r"(?:STO_ENTRY +|\.entry )(\w+)", entry):
            targets[kernel].add((entry[:3], arch[1]))
    if "__nv_relfatbin" in run("readelf", "-S", library).stdout:
        linked = run("cuobjdump", "-lelf", library, check=False).stdout
        targets["the device link"] = {("elf", arch) for arch in re.findall(r"\.sm_(\w+)\.", linked)}
    return targets


def serves(kind, arch, gpu):
    built_for = number(arch)
    if kind == "ptx" and arch.isdigit():
        return built_for <= gpu
    if arch.endswith("a") or built_for == 87:
        return built_for == gpu
    return built_for // 10 == gpu // 10 and built_for <= gpu


def support(targets, gpu):
    kinds = {kind for kind, arch in targets if serves(kind, arch, gpu)}
    if "elf" in kinds:
        return NATIVE
    return PTX_ONLY if kinds else NONE


def worst_support(kernels, gpu):
    least = min(support(kernels[kernel], gpu) for kernel in KERNELS)
    # The driver takes linked machine code, even without the kernels, before the objects' PTX.
    if least == PTX_ONLY and support(kernels["the device link"], gpu) != NONE:
        return NONE
    return least


def check_verdict(library):
    kernels = kernel_targets(library)
    (module,) = json.loads(recipe_gen("audit", library, "--json", check=False).stdout)["modules"]
    verdicts = {gpu: module["gpus"][name]["runs"] for gpu, name in GPUS.items()}
    assert verdicts == {
        gpu: ["none", "PTX only", "native"][worst_support(kernels, gpu)] for gpu in GPUS
    }
    return kernels


def floor(archs):
    """Flags rule out the GPUs below their plain archs, and all GPUs if none is plain."""
    if not archs:
        return 0
    return min((number(arch) for arch in archs if arch.isdigit()), default=LATER + 1)


def check(seed, folder):
    """What became of the draw."""
    rng, shape = random.Random(seed), list(SHAPES)[seed % len(SHAPES)]
    first, second = arch_flags(rng, shape), arch_flags(rng, shape)
    second = second if "$2" in SHAPES[shape] and rng.random() < 0.5 else first
    link, asked = rng.choice([first[0], ""]), sorted(rng.sample(ASKED, rng.choice([1, 2, 2, 3])))
    is_linked = "rdc" in shape or "lto" in shape
    one = "__device__ int one() { return 1; }\n" if is_linked else ""
    texts = {
        "a.cu": source(rng, "first", first[1], "one()" if is_linked else 1),
        "b.cu": source(rng, "second", second[1], 2) + one,
    }
    script = "set -ef; " + SHAPES[shape].replace("nvcc ", "nvcc -Xcompiler -fPIC ") + " -o lib.so"
    command = ("bash", "-c", script, "bash", first[0], second[0], link)
    for name in ("plain", "forced"):
        (folder / name).mkdir(parents=True)
        for file, text in texts.items():
            (folder / name / file).write_text(text)
    if run(*command, cwd=folder / "plain", check=False).returncode:
        return "does not build plainly"
    plain = check_verdict(folder / "plain/lib.so")

    flags = ("--arch", " ".join(asked))
    result = recipe_gen("exec", *flags, "--", *command, cwd=folder / "forced", check=False)
    story = f"{command[2:]} for {asked}:\n{result.stdout}"
    assert (folder / "forced/lib.so").exists(), story
    forced, gpus = check_verdict(folder / "forced/lib.so"), list(map(number, asked))
    floors = [floor(archs) for _, archs in (first, second)]
    for gpu in gpus:
        assert worst_support(forced, gpu) >= worst_support(plain, gpu), story
        if worst_support(forced, gpu) < NATIVE:
            assert gpu < max(floors) and f"LEFT OUT sm_{gpu}" in result.stdout, story
    assert worst_support(forced, LATER) >= worst_support(plain, LATER), story
    if result.returncode:
        assert not any(worst_support(forced, gpu) for gpu in gpus), story
        return "serves no asked GPU, and exec fails"
    return (
        "serves all"
        if all(worst_support(forced, gpu) == NATIVE for gpu in gpus)
        else "reports a floor"
    )


@pytest.mark.parametrize(
    "seeds",
    [
        range(4),
        pytest.param(range(4, 24), marks=pytest.mark.slow),
        *(pytest.param(range(n, n + 250), marks=pytest.mark.slow) for n in range(24, 1024, 250)),
    ],
    ids=lambda seeds: f"from-{seeds.start}",
)
def test_forcing_never_harms_a_build_and_the_verdict_is_cuobjdumps(tmp_path, seeds):
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        draws = {seed: pool.submit(check, seed, tmp_path / str(seed)) for seed in seeds}
    failures = [f"seed {s}: {d.exception()!r:.1500}" for s, d in draws.items() if d.exception()]
    assert not failures, "\n\n".join(failures)
    outcomes = collections.Counter(draw.result() for draw in draws.values())
    print(outcomes)
    assert outcomes["does not build plainly"] < len(seeds) / 4
