"""What a package lacks or should not hold, and what an audit examines."""

import cProfile
import shutil
import struct
import sys
from pathlib import Path

import pytest

from packages import KINDS, pack, rules, shared, tar
from recipe_gen.audit import expectations
from recipe_gen.audit.binaries import facts
from recipe_gen.audit.report import build as build_report
from recipe_gen.model import loading
from support import ROOT, TINY, build_tiny, run

PLAIN = "int one(void) { return 1; }\n"
CALLS_ONE = "int one(void); int f(void) { return one(); }\n"
MODULE = "void* PyInit_m(void) { return 0; }\n"
SITE = "lib/python3.12/site-packages/"
LINUX = "py3-none-linux_x86_64"
MANYLINUX = "py3-none-manylinux_2_28_x86_64"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return shared(tmp_path_factory.mktemp("plain"), PLAIN).read_bytes()


@pytest.fixture(scope="module")
def for_hopper(tmp_path_factory):
    flags = ("-gencode=arch=compute_90,code=sm_90", "-Xfatbin=-compress-all")
    return build_tiny(tmp_path_factory.mktemp("hopper"), TINY / "kernel.cu", *flags).read_bytes()


def record(*names):
    return "".join(f'"{name}",,\n' for name in names).encode()


def pure_wheel(folder, name):
    """One of another project, with a RECORD."""
    info = folder / name / f"{name}-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "RECORD").write_bytes(record(f"{info.name}/METADATA"))
    wheel = folder / f"{name}-1-py3-none-any.whl"
    run(sys.executable, "-m", "zipfile", "-c", wheel, info)
    shutil.rmtree(info.parent)
    return wheel


def test_each_package_in_a_folder_is_audited(audit, cli, for_hopper, plain, tmp_path):
    (dist := tmp_path / "dist").mkdir()
    (dist / "linux-64").mkdir()
    wheel = pack(".whl", dist, {"k.so": for_hopper}, tag=LINUX)
    pack(".conda", dist / "linux-64", {"lib/k.so": for_hopper})
    (dist / "tiny-1.tar.bz2").write_bytes(tar({"setup.py": b""}, "w:bz2"))
    pure_wheel(dist, "other")
    report = audit(dist, "--arch", "9.0")
    assert (report["ok"], report["examined"]["packages"]) == (True, 3)
    assert set(audit(wheel)) < set(report)
    places = [f"{wheel.name}/k.so", "linux-64/tiny.conda/lib/k.so"]
    assert [module["file"] for module in report["modules"]] == places
    assert [finding["file"] for finding in audit(dist, "--arch", "8.0")["findings"]] == places

    pack(".whl", dist, {"k.so": plain}, tag="py3-none-manylinux_2_39_x86_64")
    code, out, _ = cli("audit", dist, "--arch", "9.0", "--html", tmp_path / "page.html")
    assert code == 1
    assert f"  ok     {wheel.name}\n" in out
    assert "  FAILED tiny-1-py3-none-manylinux_2_39_x86_64.whl\n" in out
    for text in (out, (tmp_path / "page.html").read_text()):
        assert "Examined 4 packages with 8 files, 3 of them native" in text
    assert (
        cli("audit", dist, "--against", wheel)[0] == cli("audit", wheel, "--against", dist)[0] == 2
    )

    wheel.write_bytes(wheel.read_bytes()[:100])
    assert cli("audit", dist)[0] == 2


def test_a_pure_wheel_of_the_same_project_must_meet_the_expectations(audit, for_hopper, tmp_path):
    pack(".whl", tmp_path, {"k.so": for_hopper}, tag=LINUX)
    pure_wheel(tmp_path, "tiny")
    assert rules(audit(tmp_path, "--arch", "9.0")) == [("no-device-code", "error")]


def test_examining_nothing_is_no_pass(audit, cli, plain, tmp_path):
    nothing = [("nothing-examined", "error")]
    (folder := tmp_path / "dist").mkdir()
    assert rules(audit(folder)) == nothing
    (folder / "tiny-1.tar.gz").write_bytes(tar({"a.so": plain}, "w:gz"))
    assert rules(audit(folder)) == nothing
    assert "what is inside tiny-1.tar.gz." in audit(folder)["not_checked"]
    (library := tmp_path / "a.so").write_bytes(plain)
    assert cli("audit", library, "--against", folder)[0] == 2

    listed = {"tiny-1.dist-info/RECORD": record("tiny-1.dist-info/METADATA")}
    for_macos = listed | {"m.so": b"\xcf\xfa\xed\xfe" + bytes(60)}
    for files, tag in [
        (listed, "cp312-cp312-linux_x86_64"),
        (for_macos, "py3-none-macosx_11_0_arm64"),
    ]:
        assert rules(audit(pack(".whl", tmp_path, files, label="x", tag=tag))) == nothing
    report = audit(pure_wheel(tmp_path, "other"))
    assert (report["ok"], report["examined"]["listed_files"]) == (True, 1)


@pytest.mark.parametrize("module", ["lz4", "zstandard"])
def test_a_missing_decompressor_stops_the_audit(tmp_path, module):
    mode = "--compress-mode=speed" if module == "lz4" else "--compress-mode=size"
    library = build_tiny(tmp_path, TINY / "kernel.cu", "-Xfatbin=-compress-all", mode)
    code = f"import sys; sys.modules[{module!r}] = None; from recipe_gen.cli import main; main()"
    result = run(sys.executable, "-c", code, "audit", library, check=False, cwd=ROOT)
    assert (result.returncode, f"the Python package {module}" in result.stdout) == (2, True)


def test_code_in_an_unknown_packing_fails_when_archs_are_expected(audit, for_hopper, tmp_path):
    data = bytearray(for_hopper)
    flags_at = data.index(bytes.fromhex("50ed55ba")) + 16 + 40
    struct.pack_into("<Q", data, flags_at, struct.unpack_from("<Q", data, flags_at)[0] | 1 << 16)
    (library := tmp_path / "k.so").write_bytes(data)
    assert rules(audit(library, "--arch", "9.0")) == [("unreadable-code", "error")]
    assert any("unknown way" in sentence for sentence in audit(library)["not_checked"])


@pytest.mark.parametrize(
    ("kind", "source", "text"),
    [
        (".whl", "tiny-1.dist-info/RECORD", record("a.so", "p/a, b.pxd")),
        (".conda", "info/files", b"a.so\np/a, b.pxd\n"),
        (".tar.bz2", "info/paths.json", b'{"paths": [{"_path": "a.so"}, {"_path": "p/a, b.pxd"}]}'),
        (".deb", "DEBIAN/md5sums", b"0  a.so\n0  p/a, b.pxd\n"),
    ],
)
def test_a_listed_file_is_missing(audit, plain, tmp_path, kind, source, text):
    files = {"a.so": plain, source: text}
    (finding,) = audit(pack(kind, tmp_path, files, label="x"))["findings"]
    assert (finding["rule"], finding["severity"]) == ("missing-file", "error")
    assert (finding["file"], finding["names"]) == (source, ["p/a, b.pxd"])
    assert rules(audit(pack(kind, tmp_path, files | {"p/a, b.pxd": b""}, label="x"))) == []


def test_the_record_in_a_conda_package(audit, plain, tmp_path):
    def broken_rules(listed, *depends):
        files = {
            "a.so": plain,
            f"{SITE}tiny-1.dist-info/RECORD": record(listed),
            f"{SITE}tiny/include": Path("../../../../include"),
            f"{SITE}tiny/_vendor/old-1.dist-info/RECORD": record("old/tests.py"),
        }
        return rules(audit(pack(".conda", tmp_path, files, depends, "x")))

    assert (
        broken_rules("tiny/a.pxd") == broken_rules("ns/__init__.py") == [("missing-file", "error")]
    )
    assert broken_rules("tiny/a.pxd", "libtiny 1 h0_0") == [("missing-file", "warning")]
    assert broken_rules("ns/__init__.py", "ns") == []
    for harmless in ("tiny/include/a.h", "tiny/__pycache__/a.pyc", "../../../bin/tiny"):
        assert broken_rules(harmless) == []


def test_a_package_for_many_pythons_with_a_module_for_one(audit, tmp_path):
    module = shared(tmp_path, MODULE).read_bytes()
    libpython = shared(tmp_path, PLAIN, "-Wl,-soname,libpython3.10.so.1.0", name="libp.so")
    linked = shared(tmp_path, MODULE, libpython).read_bytes()
    one, wrong = "m.cpython-310-x86_64-linux-gnu.so", [("unimportable-module", "error")]

    def in_conda(name, data=module, python="python >=3.10", subdir="linux-64"):
        index = {"noarch": "python", "subdir": subdir}
        return rules(audit(pack(".conda", tmp_path, {name: data}, [python], "x", **index)))

    assert in_conda("site-packages/m.abi3.so") == []
    assert in_conda(f"site-packages/{one}", python="python 3.10.*") == []
    assert in_conda(f"site-packages/{one}") == wrong
    assert in_conda(f"site-packages/{one}", subdir="noarch") == wrong
    assert in_conda("site-packages/m.abi3.so", linked) == wrong
    assert in_conda("lib/python3.10/site-packages/m.abi3.so") == wrong
    for tag, expected in [(LINUX, wrong), ("cp310-none-linux_x86_64", [])]:
        assert rules(audit(pack(".whl", tmp_path, {one: module}, label="x", tag=tag))) == expected


@pytest.mark.parametrize(
    ("name", "soname", "is_the_machines"),
    [
        ("libcuda-984fdb42.so.570.133.07", "libcuda-984fdb42.so.570.133.07", True),
        ("libdriver.so", "libcuda.so.1", True),
        ("libnvidia-ml.so.1", "libnvidia-ml.so.1", True),
        ("libnvidia-ptxjitcompiler-0a1b2c3d.so.1", "", True),
        ("libm-2-0a1b2c3d.28.so", "libm-2-0a1b2c3d.28.so", True),
        ("libpthread-0a1b2c3d.so.0", "", True),
        ("ld-linux-x86-64.so.2", "", True),
        ("libpython3-0a1b2c3d.12.so.1.0", "", True),
        ("libcudart-0a1b2c3d.so.12", "", False),
        ("libcrypt-0a1b2c3d.so.1", "", False),
        ("libnvidia-container.so.1", "", False),
        ("libutil.so", "libutil.so", False),
    ],
)
def test_what_only_the_machine_may_supply(audit, plain, tmp_path, name, soname, is_the_machines):
    (library := tmp_path / name).write_bytes(plain)
    if soname:
        run("patchelf", "--set-soname", soname, library)
    report = audit(pack(".whl", tmp_path, {f"tiny.libs/{name}": library.read_bytes()}, label="x"))
    assert rules(report) == ([("bundled-system-library", "error")] if is_the_machines else [])


@pytest.mark.parametrize("kind", KINDS)
def test_the_toolkits_real_stub_of_the_driver(audit, tmp_path, kind):
    stub = next(Path(sys.prefix).glob("targets/*/lib/stubs/libcuda.so"))
    report = audit(pack(kind, tmp_path, {"lib/stubs/libcuda.so": stub.read_bytes()}, label="x"))
    assert ("bundled-system-library", "error") in rules(report)
    assert "bundled-system-library" not in dict(rules(audit(stub)))


@pytest.mark.parametrize(
    ("version", "met_by"),
    [
        ("GLIBC_ABI_DT_RELR", 36),
        ("GLIBC_ABI_GNU2_TLS", 43),
        ("GLIBC_ABI_DT_X86_64_PLT", 43),
        ("GLIBC_ABI_NOT_INVENTED_YET", None),
        ("GLIBC_PRIVATE", None),
    ],
)
def test_a_glibc_version_that_is_no_number(audit, tmp_path, version, met_by):
    (tmp_path / "versions").write_text(f"{version} {{ one; }};")
    flags = ("-Wl,-soname,libm.so.6", "-Wl,--version-script=versions")
    libm = shared(tmp_path, PLAIN, *flags, name="libm.so.6")
    library = shared(tmp_path, CALLS_ONE, libm)
    for minor in (35, 36, 42, 43):
        tag = f"py3-none-manylinux_2_{minor}_x86_64"
        report = audit(pack(".whl", tmp_path, {"a.so": library.read_bytes()}, label="x", tag=tag))
        is_met = met_by is not None and minor >= met_by
        assert rules(report) == ([] if is_met else [("glibc-floor", "error")])
        assert is_met or version in report["findings"][0]["evidence"]


@pytest.mark.parametrize(
    ("code", "flags", "words"),
    [
        (
            "static int x; int* p[] = {&x, &x};",
            ["-nostdlib", "-Wl,-z,pack-relative-relocs"],
            "2.36",
        ),
        ("long __isoc23_strtol(); long f() { return __isoc23_strtol(); }", ["-nostdlib"], "2.38"),
    ],
)
def test_a_need_of_a_newer_glibc_with_no_version_at_all(audit, tmp_path, code, flags, words):
    files = {"a.so": shared(tmp_path, code, *flags).read_bytes()}
    (finding,) = audit(pack(".whl", tmp_path, files, label="x", tag=MANYLINUX))["findings"]
    assert (finding["rule"], f"needs glibc {words}" in finding["evidence"]) == ("glibc-floor", True)


def test_a_library_for_musl_in_a_wheel_for_glibc(audit, plain, tmp_path):
    (library := tmp_path / "a.so").write_bytes(plain)
    run("patchelf", "--add-needed", "libc.musl-x86_64.so.1", library)
    wheel = pack(".whl", tmp_path, {"a.so": library.read_bytes()}, label="x", tag=MANYLINUX)
    assert rules(audit(wheel)) == [("wrong-platform", "error")]


def test_no_report_repeats_a_urls_credentials(cli, plain, tmp_path):
    url = "https://me:SECRET@example.invalid/torch.whl?token=SECRET"
    files = {"a.so": plain, "info/files": url.encode()}
    page = tmp_path / "page.html"
    outputs = [
        *cli("audit", pack(".conda", tmp_path, files, label="x"), "--json", "--html", page),
        *cli("audit", pack(".whl", tmp_path, {"a.so": plain}, [f"torch @ {url} ; broken"], "x")),
        *cli("audit", pack(".conda", tmp_path, {"a.so": plain}, [f"<{url}"], "x")),
    ]
    assert outputs[::3] == [1, 2, 2]
    assert "https://example.invalid/torch.whl" in outputs[1]
    assert "SECRET" not in f"{outputs} {page.read_text()}"


def test_a_manifests_cost_grows_in_step_with_its_modules(plain, tmp_path):
    def function_calls(count):
        (site := tmp_path / f"site{count}").mkdir()
        text = 'manifest-version = 1\n[package]\nname = "big"\nversion = "1"\nsummary = "s"\n'
        text += 'license = "MIT"\n[source]\npath = "."\n'
        for number in range(count):
            (site / f"m{number}x.so").write_bytes(plain)
            text += f'[[modules]]\nname = "m{number}x"\nload = "load_library"\n'
            if number % 2:
                text += f'file = "m{number}x.so*"\n'
        (manifest := tmp_path / "big.toml").write_text(text)
        package, project = facts.read(site), loading.load(manifest)
        with cProfile.Profile() as profile:
            expected = expectations.gather(package, cuda="none", manifest=project)
            result = build_report(package, expected, [])
        assert result.findings == []
        return sum(entry.callcount for entry in profile.getstats())

    function_calls(2)  # loads the tables
    assert function_calls(80) < 4.5 * function_calls(20)


def test_a_later_libstdcxx_than_the_tag_allows(audit, tmp_path):
    (tmp_path / "versions").write_text("GLIBCXX_3.4.29 { one; };")
    flags = ("-Wl,-soname,libstdc++.so.6", "-Wl,--version-script=versions")
    runtime = shared(tmp_path, PLAIN, *flags, name="runtime.so")
    files = {"a.so": shared(tmp_path, CALLS_ONE, runtime).read_bytes()}
    for minor, expected in [(31, [("libstdcxx-floor", "error")]), (34, [])]:
        tag = f"py3-none-manylinux_2_{minor}_x86_64"
        assert rules(audit(pack(".whl", tmp_path, files, label="x", tag=tag))) == expected


def test_the_installed_release_does_not_make_up_for_a_lost_library(audit, tmp_path):
    site = tmp_path / "env" / SITE
    inner = shared(tmp_path, PLAIN, "-Wl,-soname,libinner.so", name=f"env/{SITE}libinner.so")
    files = {"a.so": shared(tmp_path, CALLS_ONE, inner, rpath="$ORIGIN").read_bytes()}
    wheel = pack(".whl", tmp_path, files, label="x")
    assert rules(audit(wheel, "--prefix", tmp_path / "env")) == []
    (site / "tiny-0.dist-info").mkdir()
    (site / "tiny-0.dist-info/RECORD").write_bytes(record("libinner.so"))
    assert rules(audit(wheel, "--prefix", tmp_path / "env")) == [("missing-library", "error")]
