"""render beside the bot, whose edits are made by hand here. test_feedstock.py runs the real one."""

import codecs
import re
import shutil

import pytest
import tomli

from support import ROOT, build_environment, edit, snapshot

NEW, OTHER = "b" * 64, "c" * 64


@pytest.fixture(params=["meta", "v1"])
def feedstock(request, cli, upstream, tmp_path):
    """Its manifest and its recipe."""
    manifest = upstream.feedstock(tmp_path / "feedstock")
    assert cli("render", manifest, "--format", request.param)[0] == 0
    return manifest, next(tmp_path.glob("feedstock/recipe/*.yaml"))


def change(path, version=None, build=None, sha256=None):
    """In a recipe or a manifest."""
    text = path.read_bytes().decode()
    if version:
        text = re.sub(r'(version(:| =) ")[\d.]+', rf"\g<1>{version}", text, count=1)
    if build is not None and path.suffix == ".toml":
        text = text.replace("summary", f"build-number = {build}\nsummary")
    elif build is not None:
        text = re.sub(r"(build(:| =) )\d+", rf"\g<1>{build}", text, count=1)
    path.write_bytes((re.sub(r"[0-9a-f]{64}", sha256, text) if sha256 else text).encode())


def release(manifest):
    found = tomli.loads(manifest.read_text("utf-8-sig"))
    return (
        found["package"]["version"],
        found["package"].get("build-number", 0),
        found["source"]["sha256"],
    )


@pytest.mark.parametrize(
    ("by_bot", "by_hand", "result"),
    [
        (("1.11", 0, NEW), (), ("1.11", 0, NEW)),
        (
            (None, 3),
            ("1.9", None, OTHER),
            ("1.9", 0, OTHER),
        ),  # a step back is the maintainer's right
        (("1.11", 0, NEW), (None, 4), ("1.11", 0, NEW)),
        (("1.11", 0, NEW), ("1.12", None, OTHER), ("1.12", 0, OTHER)),
        (("1.100", 0, NEW), ("1.12", None, OTHER), ("1.100", 0, NEW)),
        (("1.11", 2, NEW), ("1.11", 1, NEW), ("1.11", 2, NEW)),
    ],
)
def test_both_sides_changes_are_kept(cli, feedstock, by_bot, by_hand, result):
    manifest, recipe = feedstock
    change(recipe, *by_bot)
    change(manifest, *by_hand)
    assert cli("render", manifest)[0] == 0
    assert release(manifest) == result
    assert cli("render", manifest, "--check")[0] == 0
    assert f'"{result[0]}"' in recipe.read_text() and result[2] in recipe.read_text()


@pytest.mark.parametrize(
    ("by_bot", "by_hand", "message"),
    [
        (("1.11",), (), "the source is still that of 1.10"),
        ((), ("1.11",), "the source is still that of 1.10"),
        (("1.11", 0, NEW), ("1.11", None, OTHER), "to different values"),
    ],
)
def test_old_source_and_conflicts_are_refused(cli, feedstock, by_bot, by_hand, message):
    manifest, recipe = feedstock
    change(recipe, *by_bot)
    change(manifest, *by_hand)
    before = snapshot(manifest.parent)
    for flags in ([], ["--check"]):
        code, _, error = cli("render", manifest, *flags)
        assert (code, message in error, snapshot(manifest.parent)) == (2, True, before)


def test_with_no_record_the_newer_side_counts_and_a_windows_manifest_stays_one(cli, feedstock):
    manifest, recipe = feedstock
    recipe.with_name("last-render.json").unlink()
    change(recipe, "1.11", 1, NEW)
    manifest.write_bytes(codecs.BOM_UTF8 + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("render", manifest)[0] == 0
    assert release(manifest) == ("1.11", 1, NEW)
    saved = manifest.read_bytes()
    assert (saved[:3], saved.count(b"\n")) == (codecs.BOM_UTF8, saved.count(b"\r\n"))


def test_a_new_url_alone_is_kept(cli, feedstock):
    manifest, recipe = feedstock
    edit(recipe, "/team/", "/moved/")
    assert cli("render", manifest)[0] == 0
    assert "/moved/tiny/archive/refs/tags/v{version}.tar.gz" in manifest.read_text()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("RECIPE", "<<<<<<< HEAD\n", "has a merge conflict"),
        ("recipe/last-render.json", "]", "is damaged"),
        ("conda-forge.yml", "provider:\n  linux_64: None  # too slow\n", "turns off linux-64"),
        ("conda-forge.yml", "provider: [a]\n", "must be mappings"),
        ("conda-forge.yml", "a: [\n", "not valid YAML"),
    ],
)
def test_files_that_cannot_be_trusted_are_refused(cli, feedstock, name, text, message):
    manifest, recipe = feedstock
    path = recipe if name == "RECIPE" else manifest.parent / name
    path.write_text(path.read_text() + text)
    before = snapshot(manifest.parent)
    code, _, error = cli("render", manifest)
    assert (code, message in error, snapshot(manifest.parent)) == (2, True, before)


def test_with_no_record_two_hashes_for_one_version_are_refused(cli, feedstock):
    manifest, recipe = feedstock
    recipe.with_name("last-render.json").unlink()
    change(recipe, sha256=NEW)
    assert "Make them agree" in cli("render", manifest)[2]


def test_a_url_that_spells_out_the_version_follows_it(cli, feedstock):
    manifest, recipe = feedstock
    edit(manifest, "v{version}", "v1.10")
    assert cli("render", manifest, "--check")[0] == 0
    change(recipe, "1.11", 0, NEW)
    cli("render", manifest)
    assert "v{version}.tar.gz" in manifest.read_text()


def test_a_source_that_cannot_follow_stops_a_relabelled_build(cli, feedstock):
    manifest, _ = feedstock
    edit(manifest, "v{version}", "0c1.10ffee")
    cli("render", manifest)
    assert "argv" in build_environment(manifest, "None", PKG_VERSION="1.10")
    assert "The source is that of 1.10" in build_environment(manifest, "None", PKG_VERSION="1.11")


def test_a_platform_that_the_bot_turns_on_is_kept(cli, feedstock):
    manifest, recipe = feedstock
    config = manifest.with_name("conda-forge.yml")
    config.write_text(
        theirs := config.read_text()
        + "provider:\n  linux_aarch64: default\n  linux_ppc64le: default\n"
    )
    assert cli("render", manifest, "--check")[0] == 1
    cli("render", manifest)
    assert tomli.loads(manifest.read_text())["matrix"]["platform"] == ["linux-64", "linux-aarch64"]
    assert config.read_text() == theirs
    assert "not ((linux and x86_64) or (linux and aarch64))" in recipe.read_text()

    edit(manifest, ', "linux-aarch64"', "")
    cli("render", manifest)
    assert "aarch64" not in manifest.read_text()
    assert "not (linux and x86_64)" in recipe.read_text()


def test_a_feedstock_keeps_its_format_and_has_no_local_pinning(cli, feedstock):
    manifest, recipe = feedstock
    shutil.rmtree(manifest.with_name(".ci_support"))
    cli("render", manifest)
    assert manifest.with_name("conda_build_config.yaml").exists()
    manifest.with_name(".ci_support").mkdir()
    manifest.rename(recipe.with_name(manifest.name))  # where staged-recipes leaves it
    for project in (manifest.parent, recipe.parent):
        assert cli("render", project)[0] == 0
        assert list(manifest.parent.rglob("*.yaml")) == [recipe]
    recipe.with_name({"meta": "recipe.yaml", "recipe": "meta.yaml"}[recipe.stem]).write_text(
        "a: b\n"
    )
    assert "left from another recipe" in cli("render", manifest.parent)[2]


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/recipe_gen/data").glob("*.toml")), ids=lambda path: path.stem
)
def test_manifests_of_the_first_release_open_unchanged(cli, tmp_path, path):
    manifest = tmp_path / "recipe-gen.toml"
    shutil.copy(path, manifest)
    for form in ("meta", "v1", "debian"):
        assert cli("render", manifest, "--format", form)[0] == 0
    assert manifest.read_bytes() == path.read_bytes()
    expected = (tmp_path / "recipe/runtime.json").read_text()
    names = {module["name"] for module in tomli.loads(path.read_text())["modules"]}
    assert {name for name in names if f'"{name}"' not in expected} <= {
        n for n in names if "rocm" in n
    }
