"""`recipe-gen build`, and through it each feature of the manifest, with the real builders."""

import json
import shutil
import sys
import tarfile

import pytest
import tomli
import yaml

from feedstocks import GIT, PICKS, handwritten, picks
from recipe_gen import __version__
from support import LAYERS, ROOT, TINY, checkout, edit, recipe_gen, run, run_in

FORMS = pytest.mark.parametrize("form", ["meta", "v1"])


def build(folder, form, *arguments, check=True):
    """conda-build 24.5 has no abi3, so meta.yaml goes to the newer one."""
    environment = {"meta": "conda-build-26", "v1": "tools"}[form]
    command = (sys.executable, "-m", "recipe_gen", "build", "--format", form, *arguments)
    return run_in(environment, *command, cwd=folder, env={"PYTHONPATH": str(ROOT)}, check=check)


def contents(folder, said):
    """For each package that was printed, its index and its files."""
    found = {}
    for path in (folder / line for line in said.stdout.splitlines() if line.startswith("dist/")):
        run_in("tools", "cph", "extract", path, "--dest", files := folder / "files" / path.name)
        index, paths = (
            json.loads((files / f"info/{n}.json").read_text()) for n in ("index", "paths")
        )
        names = {
            row["_path"].rpartition("/")[2]
            for row in paths["paths"]
            if "etc/conda" not in row["_path"]
        }
        found[index["name"]] = index | {"files": names, "path": path}
    return found


def needs(package):
    return {spec.split()[0] for spec in package["depends"]}


@FORMS
@pytest.mark.slow
def test_a_library_an_abi3_module_and_a_metapackage(tmp_path, form):
    project = shutil.copytree(LAYERS, tmp_path / "layers")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "one"], ["tag", "v2.0"]):
        run(*GIT, *command, cwd=project / "extra")
    edit(
        project / "recipe-gen.toml",
        'path = "extra"',
        f'git = "{(project / "extra").as_uri()}"\nrev = "v{{version}}"',
    )
    said = build(project, form, "--cuda", "12.9")
    assert "2 of 2 modules are sound" in said.stdout
    assert "The answer is right." in (project / "dist/conda/build.log").read_text()

    found = contents(project, said)
    assert sorted(found) == ["layers", "layers-tests", "liblayers"]
    library, module = found["liblayers"], found["layers"]
    assert library["files"] == {"liblayers.so", "liblayers_hopper.so"}
    assert ("python" in needs(library), "cuda-version >=12,<13.0a0" in library["depends"]) == (
        False,
        True,
    )
    assert {"liblayers", "six", "_python_abi3_support"} < needs(module)
    assert not {"idna", "libzlib", "bzip2", "python_abi"} & needs(module)
    assert (module["constrains"], module["noarch"]) == (["layers-classic <0"], "python")
    assert found["layers-tests"]["depends"][0].split()[::2] == ["layers", module["build"]]
    for package in found.values():
        recipe_gen("audit", package["path"], "--manifest", project)


@FORMS
@pytest.mark.slow
def test_one_build_divided_between_two_packages(tmp_path, form):
    project = shutil.copytree(TINY, tmp_path / "tiny")
    with tarfile.open(project / "tiny-1.10.tar.gz", "w:gz") as archive:
        archive.add(TINY, "tiny-1.10")
    sha256 = run("sha256sum", project / "tiny-1.10.tar.gz").stdout[:64]
    source = f'url = "{project.as_uri()}/tiny-{{version}}.tar.gz"\nsha256 = "{sha256}"'
    edit(project / "recipe-gen.toml", 'path = "."', source)
    divided = """
        [build]
        after = ['mkdir -p "${PREFIX}/share" && echo "${PKG_VERSION}" >"${PREFIX}/share/tiny.txt"']
        files = ["share/tiny.txt", "lib/python*/site-packages/tiny-*.dist-info/*"]
        [[outputs]]
        name = "tiny-kernels"
        requirements.run = ["tiny"]
        build.files = ["lib/python*/site-packages/tiny_kernels*"]
        test.commands = ['grep -x 1.10 "${PREFIX}/share/tiny.txt"']
        [matrix]
        gcc = "13"
    """
    edit(project / "recipe-gen.toml", "[matrix]", divided)
    edit(project / "recipe-gen.toml", "dtypes", 'output = "tiny-kernels"\ndtypes')
    found = contents(project, build(project, form, "--cuda", "12.9", "--arch", "8.0"))
    assert {package["build_number"] for package in found.values()} == {200}
    (module,) = found["tiny-kernels"]["files"]
    assert ("tiny.txt" in found["tiny"]["files"], module in found["tiny"]["files"]) == (True, False)
    assert b"conda-forge gcc 13." in next(project.glob(f"files/**/{module}")).read_bytes()


def test_from_a_bare_folder_and_the_cause_of_a_failure(tmp_path):
    project = shutil.copytree(TINY, tmp_path / "tiny")
    (project / "recipe-gen.toml").unlink()
    (project / "LICENSE").unlink()  # which a private build can do without
    (project / "setup.py").write_text(
        "from setuptools import Extension, setup\n"
        "modules = [Extension('tiny_kernels', ['module.c', 'kernel.cu'])]\n"
        "setup(name='tiny', version='1.10', description='One kernel', ext_modules=modules)\n"
    )
    (project / "module.c").write_text("#include <absent.h>\n")
    said = build(tmp_path, "v1", "tiny", "--cuda", "12.9", "--arch", "8.0", check=False)
    assert (said.returncode, (project / "recipe/recipe.yaml").exists()) == (1, True)
    assert "The first error, on line" in said.stdout
    assert not list(project.rglob("*.conda"))


@pytest.mark.slow
def test_a_feedstock_is_left_as_it_is_and_aarch64_is_cross_built(tmp_path):
    project = shutil.copytree(TINY, tmp_path / "tiny")
    (project / ".ci_support").mkdir()
    library = """
        [build]
        python = false
        install = ['"${CC}" -shared -x c /dev/null -o "${PREFIX}/lib/libtiny.so"']
        before = [{ if = "cross", then = 'mkdir -p "${PREFIX}/lib"' }]
        [matrix]
        cross = "linux-aarch64"
    """
    edit(project / "recipe-gen.toml", 'host = ["setuptools"]\n\n[matrix]', library)
    edit(
        project / "recipe-gen.toml",
        'functions = ["scale_{dtype}"]\ndtypes = ["fp16", "bf16"]',
        'file = "lib/libtiny.so"',
    )
    said = build(project, "v1", "--cuda", "none", "--platform", "linux-aarch64")
    (package,) = contents(project, said).values()
    assert (package["subdir"], (project / "recipe").exists()) == ("linux-aarch64", False)
    assert next(project.glob("files/**/libtiny.so")).read_bytes()[18] == 183  # EM_AARCH64


@pytest.mark.slow
def test_each_driver_gets_a_build_that_runs_on_its_oldest_gpu(tmp_path):
    project = shutil.copytree(TINY, tmp_path / "tiny")
    build(project, "v1", "--cuda", "none,12.9,13.0")
    assert picks(project / "dist/conda", "tiny") == PICKS


@pytest.mark.parametrize(
    ("form", "fault", "verdict"),
    [
        # The setup.py leaves out an arch, and the wrappers put it back.
        ("v1", "arch", "1 of 1 libraries are sound"),
        pytest.param("v1", "cpu", "none of the 1 binaries holds GPU code", marks=pytest.mark.slow),
        pytest.param("meta", "arch", "1 of 1 libraries are sound", marks=pytest.mark.slow),
    ],
)
@pytest.mark.long
def test_an_adopted_recipe(tmp_path, form, fault, verdict):
    script = handwritten(tmp_path / "tiny", form).with_name("build.sh")
    edit(script, "TINY_CUDA=1", "TINY_CUDA=" + "1" * (fault == "arch"))
    edit(script, "80-real", "80-real;86-real")
    edit(tmp_path / "tiny/setup.py", '.split(";")[FAULT == "arch" :]', '.split(";")[::2]')
    recipe_gen("adopt", tmp_path / "tiny")
    command = {
        "meta": ("conda", "mambabuild", "recipe", "--croot", tmp_path / "out"),
        "v1": (
            "rattler-build",
            "build",
            "-r",
            "recipe",
            "-m",
            "conda_build_config.yaml",
            "-c",
            "conda-forge",
        ),
    }[form]
    driver = {"CONDA_OVERRIDE_CUDA": "12.9"}
    said = run_in("tools", *command, cwd=tmp_path / "tiny", env=driver, check=False)
    assert (verdict in said.stdout, said.returncode == 0) == (True, fault == "arch"), said.stdout[
        -3000:
    ]
    assert ("Archs: sm_80 sm_86 sm_90 compute_90" in said.stdout) == (fault == "arch")


@FORMS
@pytest.mark.slow
def test_a_recipe_that_requires_the_runtime_gets_it_from_build(tmp_path, form):
    project = shutil.copytree(TINY, tmp_path / "tiny")
    keys = '[build]\nruntime = "required"\n[forcing]\nparts = ["compilers"]\n[switches]'
    edit(project / "recipe-gen.toml", "[switches]", keys)
    result = build(project, form, "--cuda", "12.9", "--arch", "8.0")
    assert "1 of 1 modules are sound" in result.stdout
    assert "Forced toolchain:" in (project / "dist/conda/build.log").read_text()
    assert not list(project.glob("recipe/**/*.py"))
    assert len(list((project / "recipe").iterdir())) == 4
    assert "recipe-gen-runtime" not in needs(contents(project, result)["tiny"])


@pytest.mark.slow
def test_recipe_gens_own_recipe(tmp_path):
    source = checkout(tmp_path / "source")
    command = (
        "rattler-build",
        "build",
        "-r",
        "conda-recipe",
        "-c",
        "conda-forge",
        "--output-dir",
        tmp_path / "out",
    )
    run_in("tools", *command, cwd=source)
    assert [path.name.split("-pyh")[0] for path in tmp_path.glob("out/noarch/*.conda")] == [
        f"recipe-gen-{__version__}"
    ]
    (source / "conda-forge.yml").write_text("conda_build_tool: rattler-build\n")
    assert (
        "in fine form"
        in run_in("tools", "conda-smithy", "recipe-lint", "conda-recipe", cwd=source).stdout
    )


def test_the_recipe_needs_what_the_project_does():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    recipe = yaml.safe_load((ROOT / "conda-recipe/recipe.yaml").read_text())["requirements"]["run"]
    assert {spec.replace(" ", "") for spec in recipe[1:]} == {
        s for s in project if not s.startswith("iced-x86")
    }


def test_a_missing_builder_is_named_before_anything_is_written(tmp_path):
    said = recipe_gen("build", TINY, "-o", tmp_path, env={"PATH": ""}, check=False)
    assert (said.returncode, "rattler-build" in said.stdout, list(tmp_path.iterdir())) == (
        2,
        True,
        [],
    )
