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


def _block(plan: Plan, maintainers_text: str) -> str:
    lines = []
    variants = list(plan.variants.values())
    arch = cuda_arch.key_value(plan.manifest, variants)
    if arch and not _sets(maintainers_text, cuda_arch.KEY):
        lines.append("# conda-forge's CI sets CONDA_OVERRIDE_CUDA_ARCH from this key.\n")
        lines.append(yaml_text.dump({cuda_arch.KEY: [arch]}))
    on_windows = [variant for variant in variants if variant.is_windows]
    differs_from_pinning = plan.is_feedstock and any(map(windows.follows_torchs_cuda, on_windows))
    if differs_from_pinning and not _sets(maintainers_text, "cuda_compiler_version"):
        releases = [When(variant.key, "win") for variant in on_windows]
        lines.append("# The releases that conda-forge builds torch with on Windows.\n")
        lines.append(yaml_text.dump({"cuda_compiler_version": When(releases, "win")}))
    if not lines:
        return ""
    return f"{_START}\n{''.join(lines)}{_END}\n"


def files(plan: Plan, current: str | None) -> dict[str, str]:
    """The file, if the recipe needs a key in it or once did."""
    text = current or ""
    present = _BLOCK.search(text)
    if _START in text and not present:
        raise InputError(f"{FILE_NAME} has lost the line {_END!r}. Put it back after our keys.")
    before, after = (text[: present.start()], text[present.end() :]) if present else (text, "")
    block = _block(plan, before + after)
    if not (block or present):
        return {}
    if before and not before.endswith("\n"):
        block = "\n" + block
    if "\r\n" in text:
        block = block.replace("\n", "\r\n")
    return {FILE_NAME: before + block + after}
