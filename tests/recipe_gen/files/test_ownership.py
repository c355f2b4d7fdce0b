"""render and adopt replace or remove only what they wrote, as they wrote it."""

import json
import shutil
import tarfile

import pytest
import tomli

from support import ROOT, TINY, edit, snapshot

MINE = "\n# my own line\n"


def append(path, text=MINE):
    path.write_text(path.read_text() + text)


@pytest.fixture
def refused(cli):
    def check(folder, *words):
        before = snapshot(folder)
        code, _, error = cli(*words)
        assert (code, snapshot(folder)) == (2, before)
        return error

    return check


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("meta", "recipe/meta.yaml"),
        ("meta", "recipe/recipe_gen_runtime/op_test/checks.py"),
        ("meta", "conda_build_config.yaml"),
        ("v1", "recipe/recipe.yaml"),
        ("v1", "recipe/build.sh"),
        ("debian", "debian/rules"),
    ],
)
def test_an_edit_stops_render_until_it_is_forced(cli, refused, project, form, name):
    folder, render = project.parent, ("render", project, "--format", form)
    cli(*render)
    append(folder / name)
    error = refused(folder, *render)
    assert f"{name} changed" in error and "-# my own line" in error
    assert cli(*render, "--check")[0] == 1
    assert cli(*render, "--force")[0] == 0
    assert MINE not in (folder / name).read_text()


def test_an_edited_file_is_not_removed_with_its_format(cli, refused, project):
    cli("render", project)
    edit(project.with_name("recipe") / "meta.yaml", "- setuptools", "- setuptools <80")
    assert "setuptools <80" in refused(project.parent, "render", project, "--format", "v1")


def test_a_local_source_changed_in_the_recipe_is_an_edit(cli, refused, project):
    cli("render", project)
    edit(project.with_name("recipe") / "meta.yaml", "path: ..", "path: ../../fork")
    assert "../../fork" in refused(project.parent, "render", project)


def test_line_ends_and_a_bom_are_no_edit(cli, project):
    cli("render", project)
    before = snapshot(project.parent)
    for name in ("meta.yaml", "build.sh", "last-render.json"):
        path = project.with_name("recipe") / name
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("render", project)[0] == 0
    assert snapshot(project.parent) == before


def test_copies_of_generated_files_stay_and_obsolete_files_go(cli, project):
    recipe = project.with_name("recipe")
    edit(project, "[matrix]", '[forcing]\nparts = ["compilers"]\n[matrix]')
    cli("render", project)
    copies = [
        shutil.copy(recipe / "build.sh", recipe / "build-old.sh"),
        shutil.copy(
            recipe / "recipe_gen_runtime/archs.py", recipe / "recipe_gen_runtime/archs.py.mine"
        ),
    ]
    edit(project, '["compilers"]', "[]")
    assert cli("render", project)[0] == 0
    assert all(path.is_file() for path in copies)
    assert not (recipe / "recipe_gen_runtime/toolchain").exists()


def test_a_reviewed_copyright_file_stays_and_a_new_licence_is_shown(cli, project):
    render, path = ("render", project, "--format", "debian"), project.parent / "debian/copyright"
    cli(*render)
    edit(project, '"MIT"', '"ISC"')
    assert cli(*render)[0] == 0 and "License: ISC" in path.read_text()

    append(path, "\nFiles: third_party/*\nLicense: Apache-2.0\n")
    reviewed = path.read_text()
    assert (cli(*render)[::2], cli(*render, "--check")[0]) == ((0, ""), 0)
    edit(project, '"ISC"', '"BSD-3-Clause"')
    code, _, said = cli(*render, "--force")
    assert (code, path.read_text()) == (0, reviewed)
    assert "+License: BSD-3-Clause" in said


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("form", ["meta", "v1", "debian"])
def test_another_packages_folder_gives_nothing_to_the_manifest(
    cli, refused, tmp_path, form, has_record
):
    text = (TINY / "recipe-gen.toml").read_text()
    for name, digit in (("alpha", "1"), ("beta", "2")):
        source = f'url = "https://tiny.example/{{version}}.tgz"\nsha256 = "{digit * 64}"'
        manifest = text.replace('"tiny"', f'"{name}"', 1).replace('path = "."', source)
        (tmp_path / f"{name}.toml").write_text(manifest)
    flags, beta = ("-o", tmp_path / "out", "--format", form), tmp_path / "beta.toml"
    cli("render", tmp_path / "alpha.toml", *flags)
    for recipe in tmp_path.glob("out/recipe/*.yaml"):  # the bot's bump
        edit(recipe, '"1.10"', '"1.11"')
        edit(recipe, "1" * 64, "3" * 64)
    if not has_record:
        next(tmp_path.rglob("last-render.json")).unlink()

    assert "was rendered for alpha" in refused(tmp_path, "render", beta, *flags)
    before = beta.read_text()
    assert cli("render", beta, *flags, "--force")[0] == 0
    assert beta.read_text() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [({"record_version": 2}, "Upgrade recipe-gen"), ({"files": {"../mine": "0"}}, "is damaged")],
)
def test_a_record_that_cannot_be_trusted(cli, refused, project, change, message):
    cli("render", project)
    record = project.with_name("recipe") / "last-render.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    assert message in refused(project.parent, "render", project)


@pytest.fixture(params=["6a67a54", "9724d9b"])
def released(request, tmp_path):
    """A project as that release rendered it, for conda-build and for Debian."""
    with tarfile.open(ROOT / f"tests/recipe_gen/data/rendered_{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "tiny"


def test_a_released_folder_becomes_what_a_new_one_is(cli, released, tmp_path):
    fresh = tmp_path / "fresh"
    fresh.mkdir()
    for name in ("recipe-gen.toml", "conda-forge.yml"):
        shutil.copy(released / name, fresh)
    for form in ("meta", "debian"):
        for folder in (released, fresh):
            assert cli("render", folder, "--format", form)[0] == 0
    (released / "debian/copyright").unlink()  # which was kept, as it may have been edited
    assert cli("render", released, "--format", "debian")[0] == 0
    backups = list(released.rglob("recipe-gen-backup"))
    assert [path for backup in backups for path in backup.rglob("*.py")] == []
    for backup in backups:
        shutil.rmtree(backup)
    assert snapshot(released) == snapshot(fresh)


def test_a_released_folder_loses_no_edit(cli, released):
    edited = ["recipe/build.sh", "recipe/op_test/fatbin.py", "debian/rules", "debian/copyright"]
    for name in edited:
        append(released / name)
    shutil.copy(released / "recipe/build.sh", released / "recipe/build-old.sh")
    edit(released / "recipe/meta.yaml", "set build = 0", "set build = 4")  # the bot's rebuild
    before = snapshot(released)

    said = "".join(cli("render", released, "--format", form)[2] for form in ("meta", "debian"))
    after = snapshot(released)
    for content in before.values():
        if MINE.encode() in content:
            assert content in after.values()
    assert all(name in said for name in edited)
    assert (released / "recipe/build-old.sh").is_file()
    assert MINE in (released / "debian/copyright").read_text()
    assert tomli.loads((released / "recipe-gen.toml").read_text())["package"]["build-number"] == 4
    assert cli("render", released, "--check")[0] == 0


def test_adopt_keeps_edits_and_copies(cli, refused, tmp_path):
    recipe = shutil.copytree(TINY.with_name("handwritten"), tmp_path / "recipe")
    (recipe / "meta.yaml").unlink()
    assert cli("adopt", recipe)[0] == 0
    copy = shutil.copy(
        recipe / "recipe_gen_runtime/archs.py", recipe / "recipe_gen_runtime/my_archs.py"
    )
    assert cli("adopt", recipe)[0] == 0 and copy.is_file()
    append(recipe / "recipe_gen_runtime/activate.sh")
    assert "-# my own line" in refused(recipe, "adopt", recipe)
