"""Recipes for win-64, as the real builders and conda-smithy read them."""

import pytest

import feedstocks
from support import ROOT, edit, run, runtime_data

BOTH = 'platform = ["linux-64", "win-64"]'
forms = pytest.mark.parametrize("form", ["meta", "v1"])


@pytest.fixture
def project(project):
    edit(project, "[matrix]", f"[matrix]\n{BOTH}")
    return project


@forms
def test_the_builders_see_msvc_with_nvcc(cli, project, form):
    libraries = 'cuda-libraries = ["libcurand", "libcufile"]'
    edit(project, "[requirements]", f"[requirements]\n{libraries}")
    edit(project, "[matrix]", '[forcing]\nparts = ["fast"]\n[matrix]\ngcc = "13"')
    code, out, _ = cli("render", project, "--format", form)
    assert (code, "`fast` needs Linux, so win-64 builds the same package" in out) == (0, True)
    cpu, cuda = sorted(feedstocks.rendered(project.parent, "win-64"), key=lambda r: r["number"])
    assert (cpu["variant"], cuda["variant"], cuda["number"]) == ("cpu", "cuda129", 200)
    assert cpu["build"] == {"vs2022_win-64", "vs_win-64"}
    assert {spec.split()[0] for spec in cuda["build"] - cpu["build"]} == {"cuda-nvcc_win-64"}
    assert "__cuda" in cuda["run"]
    assert {"libcurand-dev", "libcufile-dev"} & cuda["host"] == {"libcurand-dev"}
    _, linux = sorted(feedstocks.rendered(project.parent), key=lambda row: row["number"])
    assert {"sccache", "gxx_linux-64 13.*"} < linux["build"] and "libcufile-dev" in linux["host"]
    settings = runtime_data(project.with_name("recipe"))["forcing"]
    assert settings["12.9/win-64"]["parts"] == ["compilers", "parallel"]


@pytest.mark.parametrize("form", [pytest.param("meta", marks=pytest.mark.slow), "v1"])
def test_a_feedstock_lints_and_gets_windows_cuda_jobs(cli, upstream, tmp_path, form):
    manifest = upstream.feedstock(tmp_path / "feedstock")
    edit(manifest, "[matrix]", f"[matrix]\n{BOTH}\none-job = true")
    assert cli("render", manifest, "--format", form)[0] == 0
    jobs = feedstocks.rerender(manifest.parent, feedstocks.pinning(tmp_path))
    windows = [job for job in jobs if job["target_platform"] == ["win-64"]]
    assert sorted(job["cuda_compiler_version"][0] for job in windows) == ["12.9", "None"]
    assert all(job["cxx_compiler"] == ["vs2022"] for job in windows)
    feedstocks.lint(manifest.parent)
    assert cli("render", manifest, "--check")[0] == 0


@pytest.mark.slow
@forms
def test_windows_alone(cli, project, form):
    assert cli("render", project, "--format", form, "--platform", "win-64")[0] == 0
    scripts = {path.name for path in project.parent.glob("recipe/b*")}
    assert scripts == {"bld.bat" if form == "meta" else "build.bat"}
    rows = feedstocks.rendered(project.parent, "win-64")
    assert sorted(row["variant"] for row in rows) == ["cpu", "cuda129"]


def test_bash_never_meets_a_step_for_cmd(cli, project):
    steps = '{ if = "win", then = "if exist a (del a)", else = "rm -f a" }'
    edit(project, "[matrix]", f"[build]\nbefore = [{steps}]\n[matrix]")
    assert cli("render", project)[0] == 0
    bash, batch = (project.with_name("recipe") / name for name in ("build.sh", "bld.bat"))
    run("bash", "-n", bash)
    assert "\nrm -f a\n" in bash.read_text() and "win-64" not in bash.read_text()
    assert "\nif exist a (del a)\n" in batch.read_text() and "rm -f" not in batch.read_text()


def test_gits_line_ends_are_no_change_and_the_scripts_go_with_the_platform(cli, project):
    assert cli("render", project)[0] == 0
    script = project.with_name("recipe") / "bld.bat"
    script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("render", project, "--check")[0] == 0
    assert cli("render", project, "--platform", "linux-64")[0] == 0
    assert not [*script.parent.glob("*.bat"), *script.parent.glob("*/pe.py")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[matrix]", '[build]\nbefore = ["rm -f a"]\n[matrix]', "'rm -f a', which is for bash"),
        ("[matrix]", '[build]\ninstall = [{ if = "unix", then = "make" }]\n[matrix]', "no step"),
        ('"none", "12.9"', '"11.8"', "CUDA 11.8 does not exist for win-64"),
        ("[matrix]", '[matrix]\narchs = "8.7"', "exists only on linux-aarch64"),
        ('"tiny_kernels"', '"k"\nfile = "lib/libk.so.1"', "lib/libk.so.1, which win-64 will not"),
        ('TINY_CUDA = "1"', r'A = "a\nb"', r"cannot hold the character '\n'"),
        ('TINY_CUDA = "1"', 'A = "é"', "cannot hold the character 'é'"),
        ('TINY_CUDA = "1"', f'A = "{"a" * 9000}"', "past cmd's limit"),
    ],
    ids=lambda text: text[:20],
)
def test_what_windows_cannot_do_is_refused_by_name(cli, project, old, new, message):
    edit(project, old, new)
    code, _, error = cli("render", project)
    assert (code, message in error, project.with_name("recipe").exists()) == (2, True, False), error


def test_dsops_is_not_for_windows(cli, tmp_path):
    assert cli("render", ROOT, "--platform", "win-64", "-o", tmp_path)[0] == 2
