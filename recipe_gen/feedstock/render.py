"""Renders a manifest into a folder: manifest -> variants -> plan -> files."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from recipe_gen.errors import InputError
from recipe_gen.feedstock import bot
from recipe_gen.files import output, ownership, transaction
from recipe_gen.formats import FORMATS
from recipe_gen.formats.conda import forge_config
from recipe_gen.formats.format import Format
from recipe_gen.model import loading, matrix, planning, sources
from recipe_gen.model.manifest import Manifest
from recipe_gen.model.plan import Plan

# The package's name in a generated meta.yaml, recipe.yaml or debian/control.
_PACKAGE_NAME = re.compile(r"""(?m)^(?:(?:package|recipe):\s+name|Source): *["']?([\w.-]+)""")


class Project(NamedTuple):
    """A manifest and the folder that it is rendered in, with the bot's changes taken in."""

    path: Path
    folder: Path
    form: Format
    saved_text: str  # the manifest as it is on disk
    text: str
    manifest: Manifest
    rendered: bot.Release | None  # the release that was last rendered there


class Rendering(NamedTuple):
    plan: Plan
    comparison: ownership.Comparison
    record: bytes


def is_feedstock(folder: Path) -> bool:
    return (folder / ".ci_support").is_dir()


def present_format(folder: Path) -> str | None:
    """That of the recipe which recipe-gen wrote in this folder."""
    recipes = {name: form.recipe for name, form in FORMATS.items() if form.recipe}
    return next(
        (n for n, file in recipes.items() if output.is_generated(output.read(folder / file))), None
    )


def _offered(folder: Path) -> list[str]:
    return forge_config.platforms(output.read(folder / forge_config.FILE_NAME))


def home_folder(given: Path, path: Path) -> Path:
    """Where a project is rendered unless -o says otherwise."""
    parent = path.parent.resolve()
    if parent.name == "recipe" and (parent.parent / forge_config.FILE_NAME).is_file():
        return Path(os.path.relpath(parent.parent))
    return given if given.is_dir() else path.parent


def _other_package(folder: Path, layout: output.Layout, name: str) -> str | None:
    """The package that this folder was rendered for, if it is not the named one."""
    if recorded := ownership.read_record(folder / layout.record).package:
        return None if recorded == name else recorded
    for file in ("meta.yaml", "recipe.yaml", "control"):
        text = output.read(folder / layout.top / file) or ""
        if output.is_generated(text) and (match := _PACKAGE_NAME.search(text)):
            spellings = (name, f"{name}-split", name.replace("_", "-").strip("-"))
            return None if match[1] in spellings else match[1]
    return None


def open_project(path: Path, folder: Path, format_name: str | None, force: bool = False) -> Project:
    present = present_format(folder)
    if (form := FORMATS.get(name := format_name or present or "meta")) is None:
        raise InputError(f"{name[:40]!r} is not a format. Choose from {', '.join(FORMATS)}.")
    text = loading.text_of(path)
    manifest = loading.parse(text, path)
    other = _other_package(folder, form.layout, manifest.package.name)
    if other and not force:
        raise InputError(
            f"{folder / form.layout.top} was rendered for {other}, and {path} is for "
            f"{manifest.package.name}. Choose another folder with -o. If the package was renamed, "
            "run `recipe-gen render --force`, which takes nothing from the old recipe."
        )
    if other or not (present and form.recipe):
        return Project(path, folder, form, text, text, manifest, None)
    recipe, record = folder / str(FORMATS[present].recipe), folder / form.layout.record
    merged, rendered = bot.absorb(text, manifest, recipe, record, _offered(folder))
    if merged != text:
        manifest = loading.parse(merged, path)
    return Project(path, folder, form, text, merged, manifest, rendered)


def _without_bots_part(name: str, text: str) -> str:
    is_recipe = any(name == form.recipe for form in FORMATS.values())
    return bot.without_release(text) if is_recipe else text


def prepare(project: Project, chosen: matrix.Flags, force: bool) -> Rendering:
    folder, form = project.folder, project.form
    manifest = form.adapted(project.manifest)
    release = bot.of_manifest(manifest)
    if project.rendered and not force:
        bot.refuse_old_source(project.rendered, release, manifest)
    variants = form.variants(manifest, chosen)
    place = planning.Place(project.path.parent, folder)
    if form.recipe:
        place = place._replace(is_feedstock=is_feedstock(folder))
    plan = planning.resolve(
        manifest.model_copy(update={"matrix": chosen.over(manifest.matrix)}), variants, place
    )
    files = form.files(plan, lambda name: output.read(folder / name))

    last = ownership.read_record(folder / form.layout.record)
    comparison = ownership.compare(folder, form.layout, last, files, _without_bots_part)
    for_bot = {}
    if form.recipe:
        for_bot = bot.record_fields(release, forge_config.platforms(files[forge_config.FILE_NAME]))
    record = ownership.record_content(manifest.package.name, comparison.hashes, for_bot)
    return Rendering(plan, comparison, record)


def write(project: Project, chosen: matrix.Flags, force: bool) -> Plan:
    folder, layout = project.folder, project.form.layout
    for home in (project.path.parent, folder):
        transaction.tidy(home)
    plan, comparison, record = prepare(project, chosen, force)
    copies: output.Changes = {}
    if not force:
        cure = "run `recipe-gen render --force` to overwrite it"
        ownership.refuse_to_lose_work(folder, comparison, cure)
        copies = ownership.backups(folder, layout, comparison)
    changes = {**copies, **comparison.changes}
    if output.read(folder / layout.record) != record.decode():
        changes[folder / layout.record] = record

    home = folder
    if project.text != project.saved_text:
        if loading.text_of(project.path) != project.saved_text:
            raise InputError(f"{project.path} was edited while recipe-gen ran. Run it again.")
        changes[project.path] = project.text.encode()
        home = project.path.parent  # since a folder named with -o may be thrown away

    notes = list(ownership.notes(folder, comparison, copies))
    if project.form.recipe:
        notes += sources.credential_notices(project.manifest)
    for name in layout.shared:
        if folder / name in changes and (folder / name).exists():
            notes.append(f"Added what the recipe needs to {folder / name}.")
    if changes:
        transaction.commit(home, changes)
    for note in notes:
        print(note, file=sys.stderr)
    return plan
