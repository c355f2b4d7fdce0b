"""The names under which a recipe finds recipe-gen-runtime."""

from recipe_gen import runtime

NAME = "recipe-gen-runtime"
VERSION = runtime.__version__
SUMMARY = "Forces the toolchain of a CUDA build, and tests its result, with no GPU"
FOLDER = "recipe_gen_runtime"  # in the recipe's folder, where the recipe carries it
INSTALLED_FOLDER = f"share/{FOLDER}"  # from the prefix, where the conda package has it
DATA_FILE = "runtime.json"


def _requirement() -> str:
    """A recipe works with every later release of the same major."""
    major, minor, _ = VERSION.split(".")
    return f"{NAME} >={major}.{minor},<{int(major) + 1}"


REQUIREMENT = _requirement()
