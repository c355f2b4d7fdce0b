"""recipe/conda_build_config.yaml, which is the maintainer's. One marked block of it is ours."""

import re

from recipe_gen.errors import InputError
from recipe_gen.formats.conda import yaml_text
from recipe_gen.formats.conda.yaml_text import When
from recipe_gen.model import cuda_arch, windows
from recipe_gen.model.plan import Plan

FILE_NAME = "recipe/conda_build_config.yaml"
_START = "# Begin recipe-gen: `recipe-gen render` rewrites these lines."
_END = "# End recipe-gen."
_BLOCK = re.compile(rf"^{re.escape(_START)}.*?^{re.escape(_END)}\r?\n?", re.MULTILINE | re.DOTALL)


def _sets(text: str, key: str) -> bool:
    """Whether the maintainer gives the key values on every platform, or on Windows."""
    return bool(re.search(rf"(?m)^{key}:(?!.*# *\[(linux|unix|osx)\b)", text))


def _cuda_arch_key(plan: Plan, maintainers_text: str) -> str:
    version = cuda_arch.key_value(plan.manifest, list(plan.variants.values()))
    if not version or _sets(maintainers_text, cuda_arch.KEY):
        return ""
    comment = "# conda-forge's CI sets CONDA_OVERRIDE_CUDA_ARCH from this key.\n"
    return comment + yaml_text.dump({cuda_arch.KEY: [version]})


def _windows_cuda_key(plan: Plan, maintainers_text: str) -> str:
    variants = plan.only(is_windows=True).variants.values()
    differs_from_pinning = plan.is_feedstock and any(map(windows.follows_torchs_cuda, variants))
    if not differs_from_pinning or _sets(maintainers_text, "cuda_compiler_version"):
        return ""
    releases = [When(variant.key, "win") for variant in variants]
    comment = "# The releases that conda-forge builds torch with on Windows.\n"
    return comment + yaml_text.dump({"cuda_compiler_version": When(releases, "win")})


def _block(plan: Plan, maintainers_text: str) -> str:
    """Empty if the recipe needs no key that the maintainer has not set."""
    keys = _cuda_arch_key(plan, maintainers_text) + _windows_cuda_key(plan, maintainers_text)
    return f"{_START}\n{keys}{_END}\n" if keys else ""


def files(plan: Plan, current: str | None) -> dict[str, str]:
    """The file, if the recipe needs a key in it or once did. `current` is its present text."""
    text = current or ""
    old_block = _BLOCK.search(text)
    if old_block:
        before, after = text[: old_block.start()], text[old_block.end() :]
    elif _START in text:
        raise InputError(f"{FILE_NAME} has lost the line {_END!r}. Put it back after our keys.")
    else:
        before, after = text, ""

    block = _block(plan, before + after)
    if not block and not old_block:
        return {}
    if before and not before.endswith("\n"):
        block = "\n" + block
    if "\r\n" in text:
        block = block.replace("\n", "\r\n")
    return {FILE_NAME: before + block + after}
