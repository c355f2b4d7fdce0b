"""How the lines that `adopt` inserts name the runtime."""

from dataclasses import dataclass

from recipe_gen.model.runtime_package import FOLDER, INSTALLED_FOLDER, REQUIREMENT


@dataclass(frozen=True)
class Spelling:
    name: str
    activation: str  # the command that puts the forced toolchain in force, without its arch list
    test_command: str  # without the packages' names
    test_files: tuple[str, ...]
    requirements: tuple[str, ...]  # of both the build and the test


CARRIED = Spelling(
    "carried",
    f'source "${{RECIPE_DIR}}/{FOLDER}/activate.sh"',
    f"python -B {FOLDER} test-installed",
    test_files=(f"{FOLDER}/",),
    requirements=(),
)
REQUIRED = Spelling(
    "required",
    f'source "${{BUILD_PREFIX}}/{INSTALLED_FOLDER}/activate.sh"',
    f'python -B "${{PREFIX}}/{INSTALLED_FOLDER}" test-installed',
    test_files=(),
    requirements=(REQUIREMENT,),
)


def used_in(recipe_text: str) -> Spelling | None:
    for spelling in (CARRIED, REQUIRED):
        if spelling.test_command in recipe_text:
            return spelling
    return None


def migrated(text: str) -> str:
    """Earlier releases had the runtime in two folders, op_test/ and forcing/."""
    text = text.replace('source "${RECIPE_DIR}/forcing/activate.sh"', CARRIED.activation)
    if "python -m op_test.installed" not in text:
        return text
    text = text.replace("python -m op_test.installed", CARRIED.test_command)
    return text.replace("- op_test/", f"- {FOLDER}/")
