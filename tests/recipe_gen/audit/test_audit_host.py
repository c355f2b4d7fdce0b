"""The rules about the host, on real binaries. Where this machine can tell, dlopen is the judge."""

import platform
import random
import shutil
import struct
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from packages import pack, rules, shared
from recipe_gen.audit.binaries import dependencies
from recipe_gen.model import toolkits
from support import TINY, build_tiny, run

AVX = "void twice(float* x) { for (int i = 0; i < 64; i++) x[i] += x[i]; }\n"
PLAIN = "int one(void) { return 1; }\n"
C10 = "_ZN3c106detail14torchCheckFailEPKcS2_jS2_"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
SITE = f"lib/python{sysconfig.get_python_version()}/site-packages"
PT_LOAD, PT_GNU_STACK = 1, 0x6474E551


@pytest.fixture
def env(tmp_path):
    """A real venv. Its interpreter is the one that runs the tests."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    return tmp_path / "env"


def errors(*names):
    return [(name, "error") for name in names]


def error_if(condition, name):
    return errors(name) if condition else []


def calling(*names):
    calls = " + ".join(f"{name}()" for name in names)
    return "".join(f"int {n}(void);\n" for n in names) + f"int f(void) {{ return {calls}; }}\n"


def defining(*names):
    return "".join(f"int {name}(void) {{ return 0; }}\n" for name in names)


def stand_in(folder, soname, *symbols, flags=(), **paths):
    """A library that has only the name and the symbols of a real one. Gives its path."""
    code = defining(*symbols or ["unused"])
    return shared(folder, code, f"-Wl,-soname,{soname}", *flags, name=soname, **paths)


def package_files(*paths, folder="pkg"):
    return {f"{folder}/{path.name}": path.read_bytes() for path in paths}


def dlopen(path, python=sys.executable, first="pass"):
    """The loader's complaint, or nothing."""
    code = f"import ctypes, sys; {first}; ctypes.CDLL(sys.argv[1])"
    result = run(python, "-c", code, path, check=False, env={"LD_LIBRARY_PATH": ""})
    return result.stdout.splitlines()[-1] if result.returncode else ""


def overwrite(path, at, layout, *values):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, at, *values)
    path.write_bytes(data)


def segments(path, kind):
    """Where the headers of this kind are."""
    data = path.read_bytes()
    table, count = struct.unpack_from("<32xQ16xH", data)
    places = range(table, table + count * 56, 56)
    return [at for at in places if struct.unpack_from("<I", data, at) == (kind,)]


def unchecked(report, words):
    return any(words in sentence for sentence in report["not_checked"])


def test_the_sonames_reach_the_newest_cuda():
    newest = toolkits.releases()[-1].partition(".")[0]
    assert all(newest in row.numbers for row in toolkits.shared_libraries() if row.numbers)


def test_avx(audit, tmp_path):
    clones = '__attribute__((target_clones("avx2", "default"))) ' + AVX
    assert rules(audit(shared(tmp_path, AVX))) == []
    assert rules(audit(shared(tmp_path, clones))) == []
    for flags, level in [("-mavx2", 3), ("-mavx512f -mprefer-vector-width=512", 4)]:
        files = {"a.so": shared(tmp_path, AVX, *flags.split()).read_bytes()}
        for declared in (level - 1, level):
            depends = [f"_x86_64-microarch-level >={declared}"]
            report = audit(pack(".conda", tmp_path, files, depends, "cpu"))
            assert rules(report) == error_if(declared < level, "undeclared-avx")


@pytest.mark.parametrize(
    ("instructions", "is_bad"),
    [
        ("vzeroupper", True),
        ("vfmadd213ss %xmm0, %xmm1, %xmm2", True),
        ("vpaddd %zmm17, %zmm18, %zmm19", True),
        ("vzeroupper; movl $0xd0010f, %eax", True),  # the bytes of xgetbv, as a number
        ("vzeroupper; xgetbv", False),
        ("movl $0x77f8c5, %eax", False),  # those of vzeroupper
        ("andn %eax, %ebx, %ecx", False),  # encoded like AVX, and not of it
    ],
)
def test_a_single_instruction(audit, tmp_path, instructions, is_bad):
    library = shared(tmp_path, f'void f(void) {{ __asm__("{instructions}"); }}')
    assert rules(audit(library)) == error_if(is_bad, "undeclared-avx")


def test_the_static_cuda_runtime_does_not_pass_for_dispatch(audit, tmp_path):
    (tmp_path / "a.c").write_text(AVX)
    library = build_tiny(tmp_path, TINY / "kernel.cu", tmp_path / "a.c", "-O3", "-Xcompiler=-mavx2")
    assert rules(audit(library)) == errors("undeclared-avx")


def test_libcuda(audit, tmp_path):
    library = shared(tmp_path, calling("cuInit"), stand_in(tmp_path, "libcuda.so.1", "cuInit"))
    assert rules(audit(library)) == errors("links-libcuda")
    package = pack(".conda", tmp_path, package_files(library), ["__cuda"])
    assert rules(audit(package, "--cuda", "none")) == []
    module = shared(tmp_path, defining("PyInit_m"), name="m.so")
    with_plugin = pack(".whl", tmp_path, package_files(library, module), label="x")
    assert rules(audit(with_plugin)) == [("links-libcuda", "warning")]


@pytest.mark.parametrize(
    ("path", "needed", "severity"),
    [
        ("/home/runner/work/env/lib", "libfoo.so", "error"),
        ("/home/runner/work/env/lib", "libc10.so", "warning"),
        ("/home/runner/work/env/lib:$ORIGIN", "libm.so.6", "error"),
        ("$ORIGIN/../lib/stubs", "libfoo.so", "error"),
        ("$ORIGIN/../lib:/usr/lib/tiny", "libfoo.so", None),
        ("/usr/local/cuda-12.4/lib64", "libcudart.so.12", None),
    ],
)
def test_rpaths(audit, tmp_path, path, needed, severity):
    library = shared(tmp_path, PLAIN, stand_in(tmp_path, needed), runpath=path)
    assert rules(audit(library)) == ([("bad-rpath", severity)] if severity else [])


def test_a_library_that_is_needed_by_its_path(audit, tmp_path):
    library = shared(tmp_path, calling("one"), other := shared(tmp_path, PLAIN, name="libone.so"))
    other.unlink()
    assert "cannot open" in dlopen(library)
    assert rules(audit(library)) == errors("bad-rpath")


@pytest.mark.parametrize(
    ("kind", "needed", "loose", "pinned"),
    [
        (
            ".conda",
            "libc10.so",
            ["pytorch >=2", "pytorch >=2.1,<3", "gpytorch 1.13", "pytorch * cuda*"],
            ["pytorch >=2.10,<2.11.0a0", "pytorch=2.10", "libtorch 2.10.* cpu*"],
        ),
        (
            ".whl",
            "libtorch_cpu.so",
            [
                *("torch>=2,!=2.1", "torch<2.9", "torch~=2.8", "gpytorch==1.13"),
                *("pytorch-lightning==2.1", "torch-scatter==2.1.2"),
                *('torch==2.8; extra == "gpu"', 'torch==2.8; sys_platform == "win32"'),
            ],
            [
                *("torch==2.10.*", "Torch (==2.8.0+cu128)", "torch~=2.8.0", "torch>=2.8,<2.9"),
                'torch==2.8; platform_system == "Linux" and python_version >= "3.10"',
            ],
        ),
        (
            ".conda",
            "libcublas.so.12",
            ["libcurand >=10,<11", "libcublas >=12", "cuda-version 12.*"],
            ["libcublas >=12.9,<13", "libcusolver >=11.7,<12", "pytorch 2.10.*"],
        ),
        (
            ".whl",
            "libcudart.so.12",
            ["numpy", "nvidia-cuda-runtime>=12", "nvidia-cublas-cu12"],
            ["nvidia-cuda-runtime-cu12", "cuda-toolkit[cudart]==12.*"],
        ),
        (".whl", "libnvjpeg.so.12", ["torch==2.8.0"], ["nvidia-nvjpeg-cu12"]),
        (".deb", "libcudart.so.12", ["libgomp1"], ["libcudart12 (>= 12.0)", "cuda-cudart-12-4"]),
        (".deb", "libc10.so", ["python3-torch (>= 2.6)"], ["libtorch2.6 (>= 2.6.0+dfsg)"]),
    ],
)
def test_pins(audit, tmp_path, kind, needed, loose, pinned):
    symbol = "unused" if ".so." in needed else C10
    files = package_files(shared(tmp_path, calling(symbol), stand_in(tmp_path, needed, symbol)))

    def broken_rules(need, **more):
        return rules(audit(pack(kind, tmp_path, files | more, [need], "x"), "--cuda", "none"))

    assert {need: broken_rules(need) for need in loose} == dict.fromkeys(
        loose, errors("unpinned-library")
    )
    assert {need: broken_rules(need) for need in pinned} == {need: [] for need in pinned}
    assert broken_rules(loose[0], **{f"libs/{needed}": b""}) == []


@pytest.mark.parametrize(
    ("spec", "series"),
    [
        ("a 2.3.1 cuda*", [(2, 3)]),
        ("conda-forge::a=2.3=cuda*", [(2, 3)]),
        ("a >= 2.3 , < 2.5.0a0", [(2, 3), (2, 4)]),
        ("a 2.3.*|2.5*", [(2, 3), (2, 5)]),
        ("a[version='>=2.3,<2.4', build='cuda*']", [(2, 3)]),
    ],
)
def test_match_specs(spec, series):
    dependency = dependencies.from_conda(spec)
    assert (dependency.name, dependencies.minor_releases([dependency])) == ("a", series)
    assert dependency.build == ("cuda*" if "cuda*" in spec else "")


@pytest.mark.parametrize(
    ("spec", "admitted"),
    [
        ("pytorch 2.5", ["2.5.0"]),
        ("pytorch=2.5", ["2.5.0", "2.5.1"]),
        ("pytorch 2.5.*", ["2.5.0", "2.5.1"]),
        ("pytorch (>=2.5,<2.5.1)|2.6", ["2.5.0", "2.6.0"]),
        ("pytorch >=2.5,<2.5z", []),  # conda sorts this before 2.5, and PEP 440 cannot read it
    ],
)
def test_a_match_spec_means_what_it_does_to_conda(spec, admitted):
    dependency = dependencies.from_conda(spec)
    assert list(filter(dependency.admits, ["2.4.0", "2.5.0", "2.5.1", "2.6.0"])) == admitted


def test_torchs_stable_abi_needs_no_pin(audit, tmp_path):
    torch = stand_in(tmp_path, "libtorch_cpu.so", "aoti_torch_get_dim", C10)
    cudart = stand_in(tmp_path, "libcudart.so.13")

    def report(symbols, *depends):
        files = package_files(shared(tmp_path, calling(*symbols), torch, cudart))
        return audit(pack(".whl", tmp_path, files, depends, "x", "py3-none-any"))

    stable = report(["aoti_torch_get_dim"], "torch>=2.11")
    assert (rules(stable), unchecked(stable, "libcudart.so.13: left to")) == ([], True)
    assert rules(report(["aoti_torch_get_dim", C10], "torch>=2.11")) == errors("unpinned-library")
    assert ("unpinned-library", "warning") in rules(report(["aoti_torch_get_dim"]))


def test_cuda_from_an_extra_is_a_warning(audit, tmp_path):
    files = package_files(shared(tmp_path, PLAIN, stand_in(tmp_path, "libcublas.so.13")))
    wheel = pack(".whl", tmp_path, files, ['nvidia-cublas~=13.0; extra == "cuda"'], "x")
    assert rules(audit(wheel)) == [("unpinned-library", "warning")]


@pytest.mark.parametrize(
    ("symbol", "soname"),
    [
        ("cublasCreate_v2", "libcublas.so.13"),
        ("cublasLtMatmul", "libcublas.so.13"),
        ("curandCreateGenerator", "libcurand.so.10"),
        ("__cudaRegisterFatBinary", "libcudart.so.13"),
        ("nvrtcCompileProgram", "libnvrtc-0123abcd.so.13"),
        ("ncclAllReduce", "libnccl.so.2"),
        ("cudnnCreate", "libcudnn.so.9"),
    ],
)
def test_a_cuda_library_that_is_called_is_linked(audit, tmp_path, symbol, soname):
    library = shared(tmp_path, calling(symbol))
    assert f"undefined symbol: {symbol}" in dlopen(library)
    assert rules(audit(library)) == errors("unlinked-library")
    assert rules(audit(shared(tmp_path, calling(symbol), stand_in(tmp_path, soname, symbol)))) == []


@pytest.mark.parametrize(
    ("symbol", "linked", "is_doubtful"),
    [
        ("cublasSgemm_v2", "libtorch_cuda.so", True),
        ("cublasSgemm_v2", "libother.so", True),
        ("cudaMalloc", "libc10.so", True),
        ("cublasSgemm_v2", "libc10.so", False),
        ("cublasSgemm_v2", "libcublasLt.so.13", False),
        ("cuTensorMapEncodeTiled", "libtorch_cuda.so", False),
        ("cuTensorMapEncodeTiled", "libcudart.so.13", False),
    ],
)
def test_calls_that_another_library_may_serve(audit, tmp_path, symbol, linked, is_doubtful):
    report = audit(shared(tmp_path, calling(symbol), stand_in(tmp_path, linked)))
    assert rules(report) == error_if(not is_doubtful, "unlinked-library")
    assert unchecked(report, "calls to lib") == is_doubtful


def test_a_call_that_is_weak_or_served_by_a_bundled_library(audit, tmp_path):
    weak = shared(tmp_path, "__attribute__((weak)) " + calling("cuInit"))
    assert (dlopen(weak), rules(audit(weak))) == ("", [])
    inner = stand_in(tmp_path, "libinner.so", "cublasCreate_v2")
    outer = shared(tmp_path, calling("cublasCreate_v2"), inner, rpath="$ORIGIN")
    assert (dlopen(outer), rules(audit(tmp_path))) == ("", [])


def test_relocatable_code_needs_its_device_link(audit, tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k() {}\nvoid go() { k<<<1, 1>>>(); }\n")
    nvcc = ("nvcc", "-arch=sm_80", "-Xcompiler=-fPIC")
    run(*nvcc, "-rdc=true", "-c", "k.cu", cwd=tmp_path)
    for flags in (["--no-device-link"], []):
        run(*nvcc, "-shared", *flags, "k.o", "-o", library := tmp_path / "k.so", cwd=tmp_path)
        run("patchelf", "--remove-rpath", library)
        assert ("__cudaRegisterLinkedBinary" in dlopen(library)) == bool(flags)
        assert rules(audit(library, "--arch", "8.0")) == error_if(flags, "no-device-link")


@pytest.mark.parametrize(
    ("kind", "label", "depends", "flags"),
    [
        (".whl", "x", [], ["--cuda", "13.0"]),
        (".whl", "cu130", [], []),
        (".whl", "x", ["torch==2.9.0+cu130"], []),
        (".whl", "x", ["nvidia-cudnn-cu13"], []),
        (".whl", "x", ["nvidia-cuda-runtime~=13.0"], []),
        (".conda", "cuda130_0", [], []),
        (".conda", "x", ["cuda-version >=13.0,<14"], []),
        (".conda", "x", ["pytorch 2.10.* cuda130*"], []),
        (".deb", "x", ["libcudart13"], []),
    ],
)
def test_the_cuda_that_a_package_is_for(audit, tmp_path, kind, label, depends, flags):
    sonames = {"libcudart.so.12": True, "libcufft.so.11": True}
    sonames |= {"libcudart.so.13": False, "libcufft.so.12": False, "libcusparse.so.12": False}
    library = shared(tmp_path, PLAIN)
    for soname, is_wrong in sonames.items():
        run("patchelf", "--add-needed", soname, "--output", tmp_path / "b.so", library)
        report = audit(
            pack(kind, tmp_path, package_files(tmp_path / "b.so"), depends, label), *flags
        )
        findings = [f for f in report["findings"] if f["rule"] == "wrong-cuda-runtime"]
        expected = [("error", True)] if is_wrong else []
        assert [(f["severity"], soname in f["evidence"]) for f in findings] == expected


def test_one_build_for_each_cuda_and_bundled_runtimes(audit, tmp_path):
    def severities(cuda):
        findings = audit(tmp_path / "pkg", "--cuda", cuda)["findings"]
        return [f["severity"] for f in findings if f["rule"] == "wrong-cuda-runtime"]

    runtimes = {major: stand_in(tmp_path, f"libcudart.so.{major}") for major in (12, 13)}
    for major, runtime in runtimes.items():
        shared(tmp_path, PLAIN, runtime, name=f"pkg/libx_cuda{major}0.so")
    assert (severities("12.9"), severities("11.8")) == ([], ["error", "error"])
    assert unchecked(audit(tmp_path / "pkg"), "Pass --cuda")
    for major, cuda, severity in [(12, "13.0", "warning"), (13, "12.9", "error")]:
        shutil.rmtree(tmp_path / "pkg")
        shared(tmp_path, PLAIN, runtimes[major], name="pkg/a.so", rpath="$ORIGIN")
        shutil.copy(runtimes[major], tmp_path / "pkg")
        assert severities(cuda) == [severity]


def test_the_glibc_floor(audit, tmp_path):
    (tmp_path / "versions").write_text("GLIBC_2.32 { late; };")
    libm = stand_in(tmp_path, "libm.so.6", "late", flags=["-Wl,--version-script=versions"])
    files = package_files(library := shared(tmp_path, calling("late"), libm))
    for minor in (28, 32):
        tag = f"py3-none-manylinux_2_{minor}_x86_64"
        for kind, more, options in [
            (".whl", {}, {"tag": tag}),
            (".whl", {}, {"tag": f"{tag}.manylinux_2_34_x86_64"}),
            (".whl", {"tiny-1.dist-info/WHEEL": f"Tag: {tag}\n"}, {}),
            (".conda", {}, {"depends": [f"__glibc >=2.{minor},<3.0.a0"]}),
            (".deb", {}, {"depends": [f"libc6 (>= 2.{minor})"]}),
        ]:
            report = audit(pack(kind, tmp_path, files | more, label="x", **options))
            assert rules(report) == error_if(minor < 32, "glibc-floor")
            assert not unchecked(report, "glibc")
    old = audit(pack(".whl", tmp_path, files, label="x", tag="py3-none-manylinux2014_x86_64"))
    assert "late@GLIBC_2.32" in old["findings"][0]["evidence"]
    assert unchecked(audit(library), "glibc: it needs 2.32")


def test_an_executable_stack(audit, tmp_path):
    library = shared(tmp_path, PLAIN, "-Wl,-z,execstack")
    is_refused = tuple(map(int, platform.libc_ver()[1].split("."))) >= (2, 41)
    assert ("executable stack" in dlopen(library)) == is_refused
    assert rules(audit(library)) == errors("executable-stack")
    overwrite(library, *segments(shared(tmp_path, PLAIN), PT_GNU_STACK), "<I", 0)
    assert rules(audit(library)) == errors("executable-stack")


def test_misaligned_segments(audit, tmp_path):
    library = shared(tmp_path, PLAIN)
    code = segments(library, PT_LOAD)[1]
    (offset,) = struct.unpack_from("<Q", library.read_bytes(), code + 8)
    overwrite(library, code + 8, "<Q", offset + 8)
    assert "aligned" in dlopen(library)
    assert rules(audit(library)) == errors("misaligned-segment")
    overwrite(library, code + 8, "<Q", offset - 4096)
    overwrite(library, code + 48, "<Q", 2**21)
    for minor in (28, 35):
        wheel = pack(
            ".whl", tmp_path, package_files(library), (), "x", f"a-b-manylinux_2_{minor}_x86_64"
        )
        assert rules(audit(wheel)) == error_if(minor < 35, "misaligned-segment")


def test_another_processor(audit, tmp_path):
    files = package_files(library := shared(tmp_path, PLAIN))
    for kind, options, is_wrong in [
        (".whl", {"tag": "py3-none-linux_aarch64"}, True),
        (".conda", {"subdir": "linux-aarch64"}, True),
        (".whl", {"tag": "py3-none-linux_x86_64"}, False),
        (".conda", {"subdir": "linux-64"}, False),
    ]:
        report = audit(pack(kind, tmp_path, files, label="x", **options))
        assert rules(report) == error_if(is_wrong, "wrong-platform")
    overwrite(library, 18, "<H", 21)
    assert "No such file" in dlopen(library)
    assert rules(audit(pack(".deb", tmp_path, package_files(library), label="x"))) == errors(
        "wrong-platform"
    )
    beside = files | package_files(library, folder="ppc64le")
    assert rules(audit(pack(".conda", tmp_path, beside, label="x", subdir="linux-64"))) == []


@pytest.mark.parametrize("flags", ["-fPIE -pie", "-no-pie", "-c", "-shared -Wl,-z,nodlopen"])
def test_what_dlopen_refuses(audit, tmp_path, flags):
    (tmp_path / "a.c").write_text("int main(void) { return 0; }\n")
    run("sh", "-c", f"$CC a.c -o a.so {flags}", cwd=tmp_path)
    run("patchelf", "--remove-rpath", library := tmp_path / "a.so", check=False)
    assert dlopen(library)
    assert rules(audit(library)) == errors("not-loadable")
    if "pie" in flags:
        assert rules(audit(library.rename(tmp_path / "program"))) == []


def test_a_modules_name_and_its_python(audit, tmp_path):
    def broken_rules(tag, *names):
        files = dict.fromkeys(names, module.read_bytes())
        return rules(audit(pack(".whl", tmp_path, files, label="x", tag=f"{tag}-linux_x86_64")))

    module = shared(tmp_path, defining("PyInit_m"), name=f"other{SUFFIX}")
    output = run(sys.executable, "-c", "import other", cwd=tmp_path, check=False).stdout
    assert "does not define module export function" in output
    assert rules(audit(module)) == (wrong := errors("unimportable-module"))
    old, new = (f"m.cpython-{python}-x86_64-linux-gnu.so" for python in (311, 312))
    assert broken_rules("cp312-cp312", old) == broken_rules("cp311-abi3", old) == wrong
    assert broken_rules("cp312-cp312", new.replace("x86_64", "aarch64")) == wrong
    assert broken_rules("cp312-cp312", new) == broken_rules("cp312-cp312", old, new) == []
    assert broken_rules("cp311-abi3", "m.abi3.so", "m/__init__.abi3.so") == []
    files = {old: module.read_bytes()}
    assert (
        rules(audit(pack(".conda", tmp_path, files, ["python_abi 3.12.* *_cp312"], "x"))) == wrong
    )


def installed(audit, env, files, first="pass", depends=()):
    """The audit of a wheel before it is installed, and what dlopen says of pkg/a.so afterwards."""
    wheel = pack(".whl", env.parent, files, depends, "x")
    report = audit(wheel, "--prefix", env)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(env / SITE)
    complaint = dlopen(env / SITE / "pkg/a.so", env / "bin/python", first)
    shutil.rmtree(env / SITE / "pkg")
    return report, complaint


@pytest.mark.parametrize(
    ("paths", "loads"),
    [
        ({}, False),
        ({"rpath": "$ORIGIN/../../.."}, True),
        ({"rpath": "${ORIGIN}/../../../absent/.."}, False),
        ({"runpath": "$ORIGIN/../../.."}, False),  # which does not serve libouter's own needs
    ],
)
def test_the_search_in_an_environment(audit, env, tmp_path, paths, loads):
    inner = stand_in(env / "lib", "libinner.so.1")
    inner.symlink_to(inner.rename(inner.with_name("libinner.so.1.2")).name)
    outer = stand_in(env / "lib", "libouter.so", "outer", flags=[inner])
    library = shared(tmp_path, calling("outer", "PyLong_FromLong"), outer, **paths)
    report, complaint = installed(audit, env, package_files(library))
    assert (not complaint, rules(report)) == (loads, error_if(not loads, "missing-library"))
    assert not unchecked(report, "--prefix")
    assert unchecked(audit(library), "Pass --prefix")


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("V1 { old; }; V2 { new; };", ""),
        ("V1 { old; new; };", "version `V2' not found"),
        ("V1 { old; new; }; V2 { };", "undefined symbol: new, version V2"),
        ("V1 { old; }; V2 { local: new; };", "undefined symbol: new"),
    ],
)
def test_symbols_and_their_versions(audit, env, tmp_path, script, complaint):
    def provider(text):
        (env / "lib/versions").write_text(text)
        flags = ["-Wl,--version-script=versions"]
        return stand_in(env / "lib", "libv.so", "old", "new", flags=flags)

    code = "__attribute__((weak)) " + calling("optional", "old", "new")
    library = shared(
        tmp_path, code, provider("V1 { old; }; V2 { new; };"), rpath="$ORIGIN/../../.."
    )
    provider(script)
    report, output = installed(audit, env, package_files(library))
    assert (complaint in output, bool(output)) == (True, bool(complaint))
    assert rules(report) == error_if(complaint, "undefined-symbol")


def test_what_import_torch_has_loaded(audit, env, tmp_path):
    torch = env / SITE / "torch"
    cudart = stand_in(env / SITE / "nvidia/rt/lib", "libcudart.so.12", "cudaMalloc")
    reach = "$ORIGIN/../../nvidia/rt/lib"
    deps = stand_in(torch / "lib", "libtorch_global_deps.so", flags=[cudart], rpath=reach)
    c10 = stand_in(torch / "lib", "libc10.so", C10)
    module = shared(torch, PLAIN, c10, name=f"_C{SUFFIX}", rpath="$ORIGIN/lib")
    first = f"ctypes.CDLL('{deps}', ctypes.RTLD_GLOBAL); ctypes.CDLL('{module}')"
    for symbol, loads in [(C10, True), (C10 + "b", False)]:
        files = package_files(shared(tmp_path, calling(symbol, "cudaMalloc"), c10))
        report, complaint = installed(audit, env, files, first, ["torch==2.8.0"])
        assert (not complaint, rules(report)) == (loads, error_if(not loads, "undefined-symbol"))
    without_torch = shared(tmp_path, calling("cudaMalloc"), cudart)
    assert rules(audit(without_torch, "--prefix", env)) == [("missing-library", "warning")]


def test_a_bundled_library_that_no_rpath_reaches(audit, env, tmp_path):
    inner = stand_in(tmp_path, "libinner.so", "inner")
    for rpath, loads in [("$ORIGIN", True), ("$ORIGIN/lib", False)]:
        files = package_files(inner, shared(tmp_path, calling("inner"), inner, rpath=rpath))
        report, complaint = installed(audit, env, files)
        assert (not complaint, rules(report)) == (loads, error_if(not loads, "missing-library"))
        assert rules(audit(pack(".whl", tmp_path, files, label="x"))) == rules(report)
    report, _ = installed(audit, env, files | {"pkg/__init__.py": "ctypes.CDLL(inner)"})
    assert (rules(report), unchecked(report, "libinner.so: no RPATH")) == ([], True)


def test_a_conda_packages_links_and_its_pythons_rpath(audit, tmp_path):
    inner = stand_in(tmp_path, "libinner.so.1", "inner")
    files = {"lib/libinner.so.1.2": inner.read_bytes()}
    files[f"{SITE}/a.so"] = shared(
        tmp_path, calling("inner", "PyLong_FromLong"), inner
    ).read_bytes()
    for target, loads in [("libinner.so.1.2", True), ("gone", False), ("libinner.so.1", False)]:
        package = pack(".conda", tmp_path, files | {"lib/libinner.so.1": Path(target)}, label="x")
        report = audit(package, "--prefix", sys.prefix)
        assert rules(report) == error_if(not loads, "missing-library")


def test_the_driver_and_allowed_libraries_may_be_absent(audit, env, project, tmp_path):
    def broken_rules(symbols, soname, *flags):
        library = shared(tmp_path, calling(*symbols), stand_in(tmp_path, soname, symbols[0]))
        report = audit(library, "--prefix", env, *flags)
        return [rule for rule, _ in rules(report) if rule != "links-libcuda"]

    assert broken_rules(["cuInit"], "libcuda.so.1") == []
    assert broken_rules(["cuInit", "other"], "libcuda.so.1") == ["undefined-symbol"]
    assert broken_rules(["other"], "libvendor.so.1") == ["missing-library"]
    project.write_text(project.read_text() + '[build]\nmissing-libraries = ["libvendor.so*"]\n')
    assert broken_rules(["other"], "libvendor.so.1", "--manifest", project, "--cuda", "none") == []


def test_an_environment_with_no_python_or_a_damaged_library(audit, cli, tmp_path):
    inner = stand_in(tmp_path / "root/lib", "libinner.so", "inner")
    library = shared(tmp_path, calling("inner", "PyLong_FromLong"), inner)
    report = audit(library, "--prefix", tmp_path / "root")
    assert (rules(report), unchecked(report, "has no Python")) == ([], True)
    inner.write_bytes(inner.read_bytes()[:3000])
    code, _, error = cli("audit", library, "--prefix", tmp_path / "root")
    assert (code, "libinner.so, in the environment, is damaged" in error) == (2, True)


def test_a_module_for_another_python_than_the_environments(audit, env, tmp_path):
    for name, is_wrong in [(f"m{SUFFIX}", False), ("m.cpython-37m-x86_64-linux-gnu.so", True)]:
        report = audit(shared(tmp_path, defining("PyInit_m"), name=name), "--prefix", env)
        assert rules(report) == error_if(is_wrong, "unimportable-module")


def test_files_with_no_sections_or_only_debugging_data(audit, tmp_path):
    library = shared(tmp_path, calling("cublasCreate_v2"), "-g")
    run("sh", "-c", "$OBJCOPY --only-keep-debug a.so a.so.debug", cwd=tmp_path)
    assert rules(audit(tmp_path / "a.so.debug")) == []
    overwrite(library, 40, "<Q", 0)
    overwrite(library, 60, "<HH", 0, 0)
    assert rules(audit(library)) == errors("unlinked-library")


def test_no_damage_to_the_dynamic_tables_gets_past_the_error_message(cli, env, tmp_path):
    library = shared(tmp_path, calling("getpid", "cuInit"), rpath="$ORIGIN")
    whole, rng, codes = library.read_bytes(), random.Random(0), set()
    (dynamic,) = struct.unpack_from("<Q", whole, segments(library, 2)[0] + 8)
    for _ in range(150):
        library.write_bytes(whole)
        at = rng.choice([rng.randrange(16, 1500), dynamic + rng.randrange(400)])
        overwrite(library, at, "4s", rng.choice([bytes(4), b"\xff" * 4, rng.randbytes(4)]))
        codes.add(cli("audit", library, "--prefix", env)[0])
    assert {1, 2} <= codes <= {0, 1, 2}


def test_a_real_torch_extension_in_this_environment(audit):
    module = next(Path(sysconfig.get_path("platlib")).glob("torch/_C.*so"))
    assert audit(module, "--prefix", sys.prefix)["findings"] == []
