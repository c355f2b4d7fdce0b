"""The `render` command."""

import argparse

from recipe_gen.commands._flags import matrix_flags
from recipe_gen.errors import InputError
from recipe_gen.feedstock import render, staged
from recipe_gen.files import output
from recipe_gen.model import loading


def _open(args: argparse.Namespace) -> render.Project:
    path = loading.locate(args.project)
    if args.staged and args.output:
        raise InputError("--staged chooses the folder, so leave out -o.")
    if args.staged:
        folder = staged.folder_for(args.staged, path, loading.load(path))
    else:
        folder = args.output or render.home_folder(args.project, path)
    return render.open_project(path, folder, args.format, args.force)


def _check(project: render.Project, args: argparse.Namespace) -> int:
    changes = render.prepare(project, matrix_flags(args), args.force).comparison.changes
    if changes:
        print(output.diff(project.folder, changes))
    else:
        print(f"{project.file(project.form.layout.top)} is up to date.")
    if project.has_unsaved_changes:
        print(f"The next render will write {_unsaved_changes(project)} into {project.path}.")
    return 1 if changes else 0


def _unsaved_changes(project: render.Project) -> str:
    if staged.is_submission(project.folder):
        return '`runtime = "required"`'
    return "the bot's changes"


def run(args: argparse.Namespace) -> int:
    project = _open(args)
    if args.check:
        return _check(project, args)
    plan = render.write(project, matrix_flags(args), args.force)
    if project.has_unsaved_changes:
        package = project.manifest.package
        release = f"{package.version}, build {package.build_number}"
        print(f"Wrote {_unsaved_changes(project)} into {project.path}: {release}.")
    print("\n".join(project.form.summary(plan, project.folder)))
    return 0
