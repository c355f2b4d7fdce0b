"""Bad input gets exit code 2, a message that names the cause, and no changed file."""

import codecs

import pytest
import rattler
from hypothesis import given, settings
from hypothesis import strategies as st

from recipe_gen.model import requirements
from support import edit, snapshot


@pytest.fixture
def refused(cli, project):
    assert cli("render", project)[0] == 0

    def check(*args):
        before = snapshot(project.parent)
        code, out, err = cli(*args)
        assert (code, out) == (2, "")
        assert snapshot(project.parent) == before
        assert len(err.splitlines()) <= 6
        return err

    return check


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cuda 99.9", "CUDA 99.9 is not a known release. Choose from 10.2,"),
        ("--cuda 12.7", "CUDA 12.7 is not a known release"),
        ("--cuda 12", "'12' is not a CUDA version. Expected MAJOR.MINOR"),
        ("--cuda=", "'' is not a CUDA version"),
        ("--cuda 11.2 --arch 9.0", "arch 9.0 cannot be built: CUDA 11.2 cannot compile for it"),
        ("--cuda 13.0 --arch 7.0", "With CUDA 13.0, choose from: 7.5 8.0"),
        ("--cuda 12.9 --arch 8.7", "Jetson Orin exists only on linux-aarch64"),
        ("--cuda 12.9 --arch 12.0 --torch 2.5", "torch 2.5 does not accept it"),
        ("--cuda 13.0 --arch 10.0,10.0f", "nvcc refuses 10.0 together with 10.0f"),
        ("--cuda 11.8 --torch 2.14", "torch 2.14 needs C++20"),
        ("--cuda 10.2 --platform linux-aarch64", "CUDA 10.2 does not exist for linux-aarch64"),
        ("--arch native", "'native' is not a GPU arch"),
        ("--arch=", "the arch list is empty"),
        ("--torch 0.4", "torch 0.4 is not a known release"),
        ("--python 3.1", "Python 3.1 is not supported"),
        ("--platform win-32", "'win-32' is not a known platform"),
    ],
)
def test_flags(refused, project, flags, message):
    assert message in refused("render", project, *flags.split())


@pytest.mark.parametrize(
    ("floor", "flags", "message"),
    [
        ('cuda = "11.0"', "--cuda 10.2", "CUDA 10.2 is below the project's floor, 11.0"),
        ('arch = "8.0"', "--arch 7.5", "the project's floor is 8.0"),
        ('arch = "9.0"', "--cuda 11.2", "CUDA 11.2 has no arch at or above the project's floor"),
        ('python = "3.10"', "--python 3.9", "Python 3.9 is below the project's floor, 3.10"),
    ],
)
def test_floors(refused, project, floor, flags, message):
    edit(project, "[matrix]", f"[floors]\n{floor}\n[matrix]")
    assert message in refused("render", project, *flags.split())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("summary", "sumary", "`package.sumary` is not a known key. Did you mean `summary`?"),
        ("license-files", "License_Files", "Did you mean `license-files`?"),
        ("[matrix]", "[martix]", "`martix` is not a known key. Did you mean `matrix`?"),
        ("functions", "function", "`modules[0].function` is not a known key"),
        ("[source]", "[source]\nzzz = 1", "Expected one of path, url, sha256, subdirectory"),
        ('"12.9"', "12.10", "`matrix.cuda[1]` is not text. Put it in quotes"),
        ("[matrix]", "[matrix]\ntorch = 2.10", "`matrix.torch` is not text"),
        ("[matrix]", '[matrix]\narchs = { "12.99" = "8.0" }', "CUDA 12.99 is not a known release"),
        ('name = "tiny"\n', "", "`package.name` is missing"),
        ('"1.10"', '"1.0\\" %}{{ x }}"', "`package.version` is"),
        ('"setuptools"', '"a\\n- b"', "`requirements.host[0]` is"),
        ("TINY_CUDA", '"A;B"', "the name of an environment variable"),
        ("TINY_CUDA", "CUDAARCHS", "`switches.cuda` sets CUDAARCHS"),
        ('path = "."', 'url = "https://tiny.example/a.tgz"', "`url` with `sha256`"),
        ("scale_{dtype}", "scale", "needs both `dtypes` and a function name with {dtype}"),
        ("dtypes", "device-code = false\ndtypes", "a CPU-only build would pass the tests"),
        ("[requirements]", "[requirements]\nlinks-torch = true", "Pass --torch"),
        ('"MIT"', '"Apache 2"', "'Apache 2', which is no SPDX expression"),
        ('"MIT"', '"MIT OR"', "no SPDX expression"),
        (
            '"MIT"',
            '"LicenseRef-Unknown"',
            "`package.license` is 'LicenseRef-Unknown', a placeholder",
        ),
        ('"tiny_kernels"', '"TODO.name_the_module"', "`modules.name` is 'TODO.name_the_module', a"),
        (
            'TINY_CUDA = "1"',
            'TINY_CUDA = "TODO"',
            "`switches.cuda.TINY_CUDA` is 'TODO', a placeholder",
        ),
        (
            "[matrix]",
            'links-torch = true\nrun = ["pytorch <=2.5.1"]\n[matrix]\ntorch = "2.10"',
            "built against torch 2.10, but requires `pytorch <=2.5.1`",
        ),
        ("[matrix]", '[matrix]\ngcc = "13.2"', "Expected a major version"),
        ("[matrix]", '[build]\nskip = ["cpu", "cuda"]\n[matrix]', "nothing is left to build"),
        ("[matrix]", "[build]\npython = false\n[matrix]", "Give the steps as `build.install`"),
        ("[matrix]", '[build]\nfiles = ["lib/*"]\n[matrix]', "both the package and another output"),
        ("[matrix]", '[[outputs]]\nname = "tiny"\n[matrix]', "two outputs called tiny"),
        ("dtypes", 'output = "other"\ndtypes', "is in the output other, and there are tiny"),
        ("dtypes", 'if = "python < 3.13"\ndtypes', "is not known until it is built"),
        ("dtypes", 'archs = "hopper"\ndtypes', "'hopper' is not a GPU arch"),
        ("[source]", '[source]\npatches = ["gone.patch"]', "there is no patch"),
        ('path = "."', 'git = "../upstream"', "`git` with `rev`"),
        ('"1" }', '{ expand = "$(id)" } }', "expected a variable after each $"),
        ('"1" }', '{ jinja = "{{ x }}" } }', "or { expand = TEXT }"),
        ('"setuptools"', '{ jinja = "{{ x }} # [win]" }', "`requirements.host[0]` is"),
        ("manifest-version = 1", "manifest-version = 2", "upgrade recipe-gen"),
        (
            "[source]",
            "[source",
            "not valid TOML: Expected ']' at the end of a table declaration (at line 12",
        ),
        pytest.param("[source]", "#" * 2**20 + "\n[source]", "larger than 1 MiB", id="huge"),
        pytest.param("[source]", "a = " + "[" * 5000 + "\n[source]", "not valid TOML", id="deep"),
    ],
)
def test_manifests(refused, project, old, new, message):
    edit(project, old, new)
    assert message in refused("render", project)


def test_too_many_functions_are_refused_before_they_are_listed(refused, project):
    edit(project, '"scale_{dtype}"', ", ".join(f'"f{n}_{{dtype}}"' for n in range(10_000)))
    edit(project, '"fp16", "bf16"', ", ".join(f'"d{n}"' for n in range(10_000)))
    assert "100,000,000 function names" in refused("render", project)


@pytest.mark.parametrize("spec", ["pytorch >=2.10.1", "pytorch 2.10.* cuda*", "pytorch <2.0|>2.9"])
def test_bounds_that_admit_the_torch_and_remarks_about_todos_are_fine(cli, project, spec):
    edit(
        project,
        "[matrix]",
        f'links-torch = true  # TODO\nrun = ["{spec}"]\n[matrix]\ntorch = "2.10"',
    )
    edit(project, '"One kernel"', '"Kernels for a TODO list"')
    assert cli("render", project)[0] == 0


VERSIONS = ["2", "2.5", "2.5.1", "2.10"]
OPERATORS = ["", "=", "==", ">=", "<", "<=", ">", "!="]
BOUNDS = [operator + version for operator in OPERATORS for version in VERSIONS]
BOUNDS += [f"{version}.*" for version in VERSIONS]


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(BOUNDS), st.sampled_from(",|")), min_size=1, max_size=3),
    st.sampled_from(["2.5.0", "2.5.1", "2.10.0", "1.13.1"]),
)
def test_bounds_are_read_as_rattler_reads_them(parts, version):
    bounds = "".join(bound + separator for bound, separator in parts).rstrip(",|")
    spec = f"pytorch {bounds} cuda*"
    package = rattler.PackageRecord("pytorch", version, "cuda129_0", 0, "linux-64")
    assert requirements.admits(spec, version) == rattler.MatchSpec(spec).matches(package)


@pytest.mark.parametrize(
    ("spec", "version", "expected"),
    [
        ("pytorch 2.5", "2.5.0", True),
        ("pytorch 2.5", "2.5.1", False),  # to conda, a bare version is an exact one
        ("pytorch 2.5", "2.5", True),
        ("pytorch=2.5", "2.5.1", True),
        ("pytorch=2.5=cuda*", "2.5.1", False),
        ("pytorch >= 2.5.1, <3", "2.5", True),  # 2.5 stands for any of its patch releases
        ("pytorch >=2.5.*", "2.4", False),
        ("pytorch", "2.5", True),
        ("pytorch >=", "2.5", True),  # unreadable, which the builder reports
    ],
)
def test_a_spec_means_what_it_means_to_conda(spec, version, expected):
    assert requirements.admits(spec, version) == expected


def test_no_manifest(refused, project):
    project.unlink()
    assert f"no manifest at {project}" in refused("render", project.parent)


def test_utf_16(refused, project):
    project.write_text(project.read_text(), encoding="utf-16")
    assert "Save it as UTF-8" in refused("render", project)


def test_a_bom_and_crlf_change_nothing(cli, project):
    edit(project, "summary", 'description = """two\nlines"""\nsummary')
    cli("render", project)
    project.write_bytes(codecs.BOM_UTF8 + project.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("render", project, "--check")[0] == 0


def test_a_handwritten_file_is_kept_unless_forced(refused, cli, project):
    config = project.with_name("conda_build_config.yaml")
    config.write_text("mine: [1]\n")
    assert "--force" in refused("render", project, "--cuda", "13.0")
    assert cli("render", project, "--force")[0] == 0
    assert "zip_keys" in config.read_text()


def test_an_output_folder_that_is_a_file(refused, project):
    assert "Not a directory" in refused("render", project, "-o", project)


def test_a_failed_write_changes_nothing(refused, project, monkeypatch):
    write_bytes = type(project).write_bytes

    def fill_the_disk(path, content):
        if b"record_version" not in content:  # the last file
            return write_bytes(path, content)
        write_bytes(path, content[:10])
        raise OSError(28, "No space left on device", str(path))

    monkeypatch.setattr(type(project), "write_bytes", fill_the_disk)
    assert "No space left" in refused("render", project, "--cuda", "13.0")


@pytest.mark.parametrize(
    "words",
    ["render --torch 2.9 --torch 2.10", "render -o a -o b", "audit x --cuda 12.9 --cuda 13"],
)
def test_a_flag_that_takes_one_value_refuses_a_second(refused, words):
    assert "takes one value, and was given" in refused(*words.split())
