"""The `render` command."""

import argparse

from recipe_gen.commands._flags import matrix_flags
from recipe_gen.feedstock import render
from recipe_gen.files import output
from recipe_gen.model import loading


def run(args: argparse.Namespace) -> int:
    path = loading.locate(args.project)
    folder = args.output or render.home_folder(args.project, path)
    project = render.open_project(path, folder, args.format, args.force)
    package, is_behind = project.manifest.package, project.text != project.saved_text
    if args.check:
        changes = render.prepare(project, matrix_flags(args), args.force).comparison.changes
        print(output.diff(folder, changes) or f"{folder / project.form.layout.top} is up to date.")
        if is_behind:
            print(f"The next render will write the bot's changes into {path}.")
        return int(bool(changes))
    plan = render.write(project, matrix_flags(args), args.force)
    if is_behind:
        print(
            f"Wrote the bot's changes into {path}: {package.version}, build {package.build_number}."
        )
    print("\n".join(project.form.summary(plan, folder)))
    return 0
