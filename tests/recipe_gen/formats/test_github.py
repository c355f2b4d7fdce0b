"""`render --format github`: the file, and what its steps do when they are run."""

import hashlib
import json
import re
import shutil
import sys

import httpx
import pytest
import yaml

import wheel_files
from feedstocks import GIT, serving
from github.runner import GitHub
from recipe_gen.formats.github.workflow import FILE_NAME
from support import ROOT, TINY, edit, needs_debian, run, snapshot
from venvs import new_cache, new_venv, python_in

GITHUB = ("--format", "github")
STAND_IN, REAL = "github.wheels_stand_in:main", "recipe_gen.cli:main"
ODD_FOLDER = "it's $(id) `id` {a}: #é"


def add(manifest, text):
    manifest.write_text(f"{manifest.read_text()}\n{text}\n")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_it():
    assert run("actionlint", ROOT / FILE_NAME).stdout == ""


def test_only_jobs_that_run_none_of_the_projects_code_can_write():
    workflow = yaml.safe_load((ROOT / FILE_NAME).read_text())
    assert workflow["permissions"] == {}
    for job in workflow["jobs"].values():
        checkouts = [step for step in job["steps"] if "checkout" in step.get("uses", "")]
        assert all(step["with"]["persist-credentials"] is False for step in checkouts)
        assert bool(checkouts) == (job["permissions"] == {"contents": "read"})
        for step in job["steps"]:
            assert not ("recipe-gen " in step.get("run", "") and "GH_TOKEN" in step.get("env", {}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "would be a stranger's"),
        ("recipe-gen = 'recipe-gen==1.0'", "A bare name would be looked up on PyPI"),
        ("recipe-gen = 'https://me:hunter2@forge.example/a.whl'", "may be credentials"),
        ("recipe-gen = './${{ github.token }}'", "`github.recipe-gen` is"),
        ("recipe-gen = '.'\nrunner = '${{ github.ref }}'", "`github.runner` is"),
        ("recipe-gen = '.'\ntags = 'v\" #'", "`github.tags` is"),
    ],
)
def test_bad_keys_write_nothing(cli, project, keys, message):
    add(project, f"[github]\n{keys}")
    code, _, error = cli("render", project, *GITHUB)
    assert (code, message in error, "hunter2" in error) == (2, True, False), error
    assert not (project.parent / ".github").exists()


def test_flags_and_places_that_it_cannot_follow_are_refused(cli, project, tmp_path):
    add(project, "[github]\nrecipe-gen = '.'")
    assert "under `[wheels]`" in cli("render", project, *GITHUB, "--cuda", "13.0")[2]
    assert "is outside the folder" in cli("render", project, *GITHUB, "-o", tmp_path / "other")[2]
    moved = project.parent.rename(tmp_path / "${{ github.token }}")
    assert "cannot be written into a workflow" in cli("render", moved, *GITHUB, "-o", tmp_path)[2]


def test_a_manifest_with_torch_only_for_its_wheels(cli, project):
    edit(project, "[requirements]", "[requirements]\nlinks-torch = true")
    add(project, "[wheels]\ntorch = ['2.9']\n[github]\nrecipe-gen = '.'")
    code, _, error = cli("render", project, *GITHUB)
    assert code == 0, error


def test_other_files_and_edits_are_kept(cli, project):
    add(project, "[github]\nrecipe-gen = 'git+https://forge.example/team/recipe-gen@v1.0'")
    folder = project.parent
    (folder / ".github/workflows").mkdir(parents=True)
    (folder / ".github/workflows/wheels.yml").write_text("name: Mine\n")
    before = snapshot(folder)
    assert cli("render", project, *GITHUB)[0] == cli("render", project, *GITHUB, "--check")[0] == 0
    after = snapshot(folder)
    assert (before.items() <= after.items(), len(after) - len(before)) == (True, 2)

    edit(folder / FILE_NAME, "name: Wheels", "name: Edited")
    code, _, error = cli("render", project, *GITHUB)
    assert (code, "changed after recipe-gen wrote it" in error) == (2, True)


@pytest.fixture
def github(tmp_path):
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served") as url:
        yield GitHub(tmp_path, tmp_path / "served", url)


def set_up(github, cli, entry_point):
    """The tiny project, and a wheel whose `recipe-gen` runs this checkout. Gives the manifest."""
    scripts = f"[console_scripts]\nrecipe-gen = {entry_point}\n"
    files = {"launcher-1.dist-info/entry_points.txt": scripts}
    launcher = wheel_files.make(github.work, "launcher", "1", files=files)
    manifest = shutil.copytree(TINY, github.work / ODD_FOLDER) / "recipe-gen.toml"
    add(manifest, f"[github]\nrecipe-gen = './{launcher.name}'")
    assert cli("render", manifest, *GITHUB, "-o", github.work)[0] == 0
    return manifest


def published(github):
    """The SHA-256 of each wheel that Pages lists, by name, once its downloads are seen to match."""
    hashes = {}
    for entry in json.loads((github.served / "pages/whl/catalog.json").read_text())["wheels"]:
        for suffix, key in (("", "sha256"), (".metadata", "metadata_sha256")):
            answer = httpx.get(f"{entry['files_url']}/{entry['file']}{suffix}", trust_env=False)
            assert hashlib.sha256(answer.content).hexdigest() == entry[key]
        hashes[entry["file"]] = entry["sha256"]
    return hashes


def add_docs(github, tmp_path):
    run("git", "clone", "-q", "--branch=gh-pages", github.origin, docs := tmp_path / "docs")
    (docs / "index.html").write_text("The manual")
    for command in (["add", "."], ["commit", "-qm", "Docs"], ["push", "-q"]):
        run(*GIT, *command, cwd=docs)


@needs_debian("jq")
@pytest.mark.slow
def test_two_releases_and_the_rerun_of_a_failed_build(github, cli, tmp_path):
    manifest = set_up(github, cli, STAND_IN)
    first = github.push_tag("v1.10")
    broken = {"BROKEN_CELLS": "cp311-cu128-torch2.9"}
    assert first.jobs(env=broken) == {"build": "failure"}, github.log
    incomplete = published(github)
    assert len(incomplete) == 2

    add_docs(github, tmp_path)
    edit(manifest, '"1.10"', '"2.0"')
    second = github.push_tag("v2/$(id);`id`#'")
    assert second.jobs() == {}, github.log
    assert len(published(github)) == 5
    assert (github.served / "pages/index.html").read_text() == "The manual"

    # What the first run made of the index is out of date by now.
    assert first.jobs("pages") == {"pages": "failure"}
    assert "Another run has changed the index" in github.log
    # Its wheels come out with other bytes this time.
    assert first.jobs("build", "release", "index", "pages") == {}, github.log
    assert first.jobs("pages") == {}, github.log
    complete = published(github)
    assert (len(complete), incomplete.items() <= complete.items()) == (6, True)
    assert not list((github.served / "pages").rglob("*.whl*"))


@needs_debian("jq")
@pytest.mark.slow
def test_no_release_comes_of_a_branch_or_of_no_wheels(github, cli):
    set_up(github, cli, STAND_IN)
    attempt = github.push_tag("v1.10")
    broken = {"BROKEN_CELLS": "cp311-cu128-torch2.9 cp312-cu128-torch2.9 cp312-cu130-torch2.11"}
    results = attempt.jobs(env=broken)
    assert (results["release"], results["pages"]) == ("failure", "skipped")
    attempt.context["github.ref_type"] = "branch"
    assert attempt.jobs() == dict.fromkeys(["release", "index", "pages"], "skipped")
    assert snapshot(github.served) == {}


@needs_debian("jq")
@pytest.mark.slow
def test_two_releases_of_real_builds(github, cli, tmp_path):
    manifest = set_up(github, cli, REAL)
    matrix = f'cuda = ["13.0"]\narchs = "9.0"\npython = ["3.{sys.version_info.minor}"]'
    edit(manifest, 'cuda = ["none", "12.9"]', matrix)
    # The compiler cache takes only a call that does not also link.
    compile_first = """\
subprocess.check_call(["nvcc", "-c", "-Xcompiler=-fPIC", *flags, "kernel.cu", "-o", "kernel.o"])
        command = ["""
    edit(manifest.with_name("setup.py"), '"kernel.cu", "-o", path', '"kernel.o", "-o", path')
    edit(manifest.with_name("setup.py"), 'command = ["nvcc"', f'{compile_first}"nvcc"')
    assert github.push_tag("v1.10").jobs(prepare=_with_toolchains) == {}, github.log
    for file in (manifest, manifest.with_name("setup.py")):
        edit(file, '"1.10"', '"1.11"')
    assert github.push_tag("v1.11").jobs(prepare=_with_toolchains) == {}, github.log
    assert len(published(github)) == 2
    logs = "".join(log.read_text() for log in tmp_path.glob("*/temp/wheels/logs/*.log"))
    assert re.search(r"Saved: ([1-9]\d*) of \1 compiler passes", logs), logs

    venv = new_venv(tmp_path / "venv")
    target = ("--python", venv, "--cuda", "13.0", "--gpu", "H100")
    code, out, error = cli("install", "tiny<1.11", *target, "--index", f"{github.url}/pages/whl")
    assert (code, "tiny 1.10+cu.13.0" in out) == (0, True), error
    assert python_in(venv, "import tiny_kernels; print(tiny_kernels.__name__)") == "tiny_kernels\n"


def _with_toolchains(runner_temp):
    new_cache(runner_temp / "cache")
