"""What the real rattler-build and conda-smithy make of the files."""

import hashlib
import json
import re
import shutil
import uuid
from pathlib import Path

import pytest
import tomli

from feedstocks import lint, pinning, rendered, rerender, tools_prefix
from support import HOSTILE, ROOT, TINY, build_environment, edit, run_in

# conda-smithy takes several times as long over a meta.yaml. dsops's own is rerendered in every run.
FORMS = pytest.mark.parametrize("form", [pytest.param("meta", marks=pytest.mark.slow), "v1"])


def test_rattler_build_sees_the_exact_variants_and_text_stays_text(cli, project):
    edit(project, '"One kernel"', json.dumps(HOSTILE + " ${{ y }}"))
    cli("render", project, "--format", "v1", "--cuda", "none,11.2,13.0", "--python", "3.10,3.12")
    command = "rattler-build build -r recipe -m conda_build_config.yaml --render-only > found.json"
    run_in("tools", "sh", "-c", command, cwd=project.parent)
    found = [row["recipe"] for row in json.loads(project.with_name("found.json").read_text())]
    by_name = {recipe["build"]["string"].partition("h")[0]: recipe for recipe in found}
    kinds = {"cpu": "None", "cuda112": "11.2", "cuda130": "13.0"}
    assert len(found) == 6
    assert set(by_name) == {f"{kind}_py{python}" for kind in kinds for python in (310, 312)}
    for name, recipe in by_name.items():
        cuda = kinds[name.partition("_")[0]]
        assert (recipe["package"]["version"], recipe["about"]["summary"]) == (
            "1.10",
            HOSTILE + " ${{ y }}",
        )
        assert recipe["build"]["number"] == {"None": 0, "11.2": 300, "13.0": 200}[cuda]
        assert recipe["build"]["script"]["env"] == {"cuda_compiler_version": cuda}
        assert ("__cuda" in recipe["requirements"]["run"]) == (cuda != "None")
        assert "recipe_gen_runtime test" in json.dumps(recipe["tests"])


def test_a_change_of_format_leaves_one_recipe(cli, project):
    cli("render", project)
    project.with_name("conda-forge.yml").write_text("bot: {}\n")
    cli("render", project, "--format", "v1")
    assert [path.name for path in project.parent.glob("recipe/*.yaml")] == ["recipe.yaml"]
    assert (
        project.with_name("conda-forge.yml").read_text()
        == "bot: {}\nconda_build_tool: rattler-build\n"
    )


def jobs(feedstock, pinning_file):
    """Each job's platform and CUDA, once it is known that every Python has it."""
    found = [
        (*job["target_platform"], *job["cuda_compiler_version"], *job.get("python", [None]))
        for job in rerender(feedstock, pinning_file)
    ]
    kinds, pythons = {job[:2] for job in found}, {job[2] for job in found}
    assert len(found) == len(set(found)) == len(kinds) * len(pythons)
    assert len(pythons) >= 2
    return kinds


def on_x86(*cudas):
    return {("linux-64", cuda) for cuda in ("None", *cudas)}


@FORMS
@pytest.mark.long
def test_dsops_passes_lint_and_gets_one_job_for_each_variant(cli, tmp_path, form):
    feedstock = tmp_path / "dsops-feedstock"
    (feedstock / ".ci_support/migrations").mkdir(parents=True)
    cli("render", ROOT, "--format", form, "-o", feedstock)
    lint(feedstock)
    migration = tools_prefix() / "share/conda-forge/migrations/cuda130.yaml"
    shutil.copy(migration, feedstock / ".ci_support/migrations")
    found = rerender(feedstock, tools_prefix() / "conda_build_config.yaml")
    assert sorted(job["cuda_compiler_version"] for job in found) == [["12.9"], ["13.0"], ["None"]]
    assert all(len(set(job["python"])) >= 4 for job in found)


@FORMS
@pytest.mark.long
def test_a_year_of_a_feedstock(cli, upstream, tmp_path, form):
    feedstock = tmp_path / "tiny-feedstock"
    manifest = upstream.feedstock(feedstock)
    edit(manifest, "[matrix]", '# My own remark.\n[matrix]\ngcc = { "13.0" = "13" }')
    recipe = feedstock / "recipe" / {"meta": "meta.yaml", "v1": "recipe.yaml"}[form]
    assert cli("render", feedstock, "--format", form)[0] == 0
    config = feedstock / "conda-forge.yml"
    config.write_text(own_keys := config.read_text() + "azure:\n  free_disk_space: true  # mine\n")
    pinned = pinning(tmp_path, "13.0")

    def bot(*version):
        run_in("bot", "python", ROOT / "tests/autotick.py", feedstock, *version)

    def holds(version, build, sha256, cuda):
        assert jobs(feedstock, pinned) == on_x86("12.9", cuda)
        as_left = recipe.read_text()
        code, diff, _ = cli("render", feedstock, "--check")
        assert code == 0, diff
        assert cli("render", feedstock)[0] == 0
        assert cli("render", feedstock, "--check")[0] == 0
        assert (recipe.read_text(), config.read_text()) == (as_left, own_keys)
        written = tomli.loads(manifest.read_text())
        assert (written["package"]["version"], written["source"]["sha256"]) == (version, sha256)
        assert written["package"].get("build-number", 0) == build
        assert "# My own remark." in manifest.read_text()
        assert "# of the archive" in manifest.read_text()

    sha256 = upstream.release("1.11")
    bot("1.11")
    holds("1.11", 0, sha256, "13.0")

    bot()
    holds("1.11", 1, sha256, "13.0")

    pinned = pinning(tmp_path, "13.4", gcc="15")
    holds("1.11", 1, sha256, "13.4")
    assert build_environment(manifest, "13.4")["TORCH_CUDA_ARCH_LIST"].startswith("7.5;")
    assert "Add to matrix.cuda" in build_environment(manifest, "14.0")
    job = next(feedstock.glob(".ci_support/*13.4*python3.12*"))
    local = shutil.copytree(feedstock / "recipe", tmp_path / "local/recipe").parent
    shutil.copy(job, local / "conda_build_config.yaml")
    (package,) = rendered(local)
    assert [spec for spec in package["build"] if spec.startswith("gxx")] == ["gxx_linux-64 13.*"]

    sha256 = upstream.release("1.12", modules=["tiny_kernels", "tiny_more"])
    code, out, _ = cli("update", feedstock)
    assert (code, "came    module tiny_more" in out) == (0, True)
    holds("1.12", 0, sha256, "13.4")
    lint(feedstock)


@FORMS
def test_every_platform_and_jetson_get_their_jobs(cli, upstream, tmp_path, form):
    feedstock = tmp_path / "tiny-feedstock"
    platforms = 'platform = ["linux-64", "linux-aarch64", "osx-arm64"]\ncross = ["osx-arm64"]'
    skip = '[build]\nskip = ["python != 3.12", "linux-aarch64 and cpu"]'
    edit(upstream.feedstock(feedstock), "[matrix]", f"{skip}\n[matrix]\n{platforms}\njetson = true")
    cli("render", feedstock, "--format", form)
    lint(feedstock)
    (migrations := feedstock / ".ci_support/migrations").mkdir()
    shutil.copy(tools_prefix() / "share/conda-forge/migrations/arm_variant_type.yaml", migrations)
    found = [
        (*job["target_platform"], *job["cuda_compiler_version"], *job.get("arm_variant_type", []))
        for job in rerender(feedstock, pinning(tmp_path, "13.4"))
    ]
    on_arm = [("12.9", "sbsa"), ("12.9", "tegra"), ("13.4", "sbsa")]
    others = [*on_x86("12.9", "13.4"), ("osx-arm64", "None")]
    assert sorted(found) == sorted([*others, *(("linux-aarch64", *job) for job in on_arm)])
    assert cli("render", feedstock, "--check")[0] == 0


@FORMS
def test_one_job_builds_every_python(cli, upstream, tmp_path, form):
    feedstock = tmp_path / "tiny-feedstock"
    manifest = upstream.feedstock(feedstock)
    edit(manifest, "[matrix]", '[forcing]\nparts = ["fast"]\n[matrix]\none-job = true')
    cli("render", feedstock, "--format", form)
    lint(feedstock)
    found = rerender(feedstock, pinning(tmp_path, "13.4"))
    assert sorted(job["cuda_compiler_version"] for job in found) == [["12.9"], ["13.4"], ["None"]]
    assert [len(set(job["python"])) for job in found] == [2, 2, 2]
    assert cli("render", feedstock, "--check")[0] == 0


BUILDERS = {
    "meta": "conda mambabuild recipe -m pins.yaml --croot out --override-channels -c conda-forge",
    "v1": "rattler-build build -r recipe -m pins.yaml --output-dir out -c conda-forge",
}


@pytest.mark.slow
@pytest.mark.parametrize("form", BUILDERS)
def test_a_fast_job_shares_its_passes_between_pythons(cli, upstream, tmp_path, form):
    feedstock = tmp_path / "tiny-feedstock"
    archive = Path(
        shutil.make_archive(upstream.root / "team/tiny-1.10", "gztar", TINY.parent, "tiny")
    )
    sha256 = hashlib.sha256(archive.read_bytes()).hexdigest()
    source = f'url = "{upstream.url}-{{version}}.tar.gz"\nsha256 = "{sha256}"'
    manifest = upstream.feedstock(feedstock, source)
    step = f"nvcc -c kernel.cu -o extra.o -Dscale=new_{uuid.uuid4().hex}"  # in no earlier cache
    more = f'[build]\nbefore = ["{step}"]\n[forcing]\nparts = ["fast"]\n[matrix]\none-job = true'
    edit(manifest, "[matrix]", more)
    flags = ("--format", form, "--cuda", "12.9", "--arch", "9.0")
    cli("render", feedstock, *flags)
    cli("render", feedstock, *flags, "--python", "3.12,3.13", "-o", tmp_path / "local")
    shutil.copy(tmp_path / "local/conda_build_config.yaml", feedstock / "pins.yaml")
    driver = {"CONDA_OVERRIDE_CUDA": "12.9"}  # as conda-forge's CI sets it
    said = run_in("tools", *BUILDERS[form].split(), cwd=feedstock, env=driver).stdout
    names = sorted(
        path.name.partition("-1.10-")[0] for path in feedstock.glob("out/linux-64/tiny*")
    )
    assert names == ["tiny", "tiny", "tiny-gpu"]
    assert re.findall(r"(\d+) of (\d+) compiler passes came", said) == [("0", "4"), ("4", "4")]
