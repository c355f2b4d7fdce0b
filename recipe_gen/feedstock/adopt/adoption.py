"""Edits a hand-written recipe, and lists the faults that are left to its maintainer."""

import textwrap
from pathlib import Path

from recipe_gen.errors import InputError
from recipe_gen.feedstock.adopt import document, faults, scripts, testing
from recipe_gen.feedstock.adopt.document import File, Insertion, Recipe
from recipe_gen.files import output, ownership, transaction
from recipe_gen.formats import runtime_files
from recipe_gen.model import environment, manifest, toolkits
from recipe_gen.model.plan import Runtime
from recipe_gen.model.variant import Variant

_LAYOUT = output.Layout(
    top=".",
    record="last-adopt.json",
    backup="recipe-gen-backup",
    released_folders=("op_test", "forcing"),
)


def _runtime_files() -> dict[str, str]:
    """The arch list is the recipe's own, and reaches the wrappers when it is built."""
    parts, switches = manifest.FORCING_PARTS, manifest.Switches.model_construct()
    settings = environment.forcing(
        parts, switches, Variant("linux-64", toolkits.cpu_pinning()), keep_floor=True
    )
    features = {"activate", "forcing", "record_archs", "test_installed", *settings["parts"]}
    runtime = Runtime(True, frozenset(features), op_test=None, forcing={"any": settings})
    return runtime_files.files(runtime)


def _edits(recipe: Recipe, found: list[list[scripts.Line]]) -> output.Changes:
    if not any(scripts.builds(line) for script in found for line in script):
        raise InputError(
            "no call of pip, setup.py, cmake, meson, ninja, make or nvcc was found in the scripts "
            f"of {recipe.file.path}, so there is no place for the forced toolchain."
        )
    archs = scripts.arch_list(recipe, found)
    insertions: dict[File, list[Insertion]] = {
        recipe.file: list(testing.insertions(recipe, bool(archs)))
    }
    for script in found:
        for file, insertion in scripts.activations(recipe, script, archs):
            insertions.setdefault(file, []).append(insertion)
    return {file.path: file.with_insertions(some) for file, some in insertions.items() if some}


def _print_faults(given: Path) -> None:
    """Read anew, so that the line numbers are those of the files as they now are."""
    recipe = document.load(given)
    found = scripts.find(recipe)
    if not scripts.arch_list(recipe, found):
        print(
            "The archs are neither forced nor tested: no list was found in TORCH_CUDA_ARCH_LIST, "
            "CUDAARCHS or CMAKE_CUDA_ARCHITECTURES."
        )
    listed = faults.find(recipe, [line for script in found for line in script])
    for fault in listed:
        print(f"\n{fault.file.path}:{fault.file.line_of(fault.at)} [{fault.kind}]")
        print(textwrap.indent(textwrap.fill(fault.text, 98, break_on_hyphens=False), "  "))
    print(
        f"\nFaults left for you to mend: {len(listed)}." if listed else "No known fault was found."
    )


def adopt(feedstock: Path, *, only_check: bool) -> bool:
    """Whether the recipe is up to date afterwards."""
    recipe = document.load(feedstock)
    folder = recipe.file.path.parent
    if "cuda" not in recipe.file.text:
        raise InputError(f"{recipe.file.path} says nothing of CUDA, so there is nothing to adopt.")
    if not only_check:
        transaction.tidy(folder)
    edits = _edits(recipe, scripts.find(recipe))
    record = ownership.read_record(folder / _LAYOUT.record)
    ours = ownership.compare(folder, _LAYOUT, record, _runtime_files())
    ownership.refuse_to_lose_work(folder, ours, cure="delete the file")
    print(output.diff(folder, edits), end="")
    if not only_check:
        copies = ownership.backups(folder, _LAYOUT, ours)
        notes = list(ownership.notes(folder, ours, copies))
        new_record = {folder / _LAYOUT.record: ownership.record_content(None, ours.hashes, {})}
        transaction.commit(folder, {**copies, **edits, **ours.changes, **new_record})
        for note in notes:
            print(note)
    is_done = not (only_check and (edits or ours.changes))
    state = "has" if is_done else "lacks"
    print(f"{recipe.file.path} {state} the current op test and forced toolchain.")
    _print_faults(feedstock)
    return is_done
