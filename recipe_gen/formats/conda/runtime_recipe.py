"""The recipe of recipe-gen-runtime, with its source beside it."""

from collections.abc import Sequence

from recipe_gen.files.output import MARK
from recipe_gen.formats import runtime_files
from recipe_gen.formats.conda import yaml_text
from recipe_gen.model.runtime_package import FOLDER, INSTALLED_FOLDER, NAME, SUMMARY, VERSION

_RECIPE = f"""\
# {MARK}, as is {FOLDER}/. Do not edit them.
package:
  name: {NAME}
  version: "{VERSION}"

source:
  path: {FOLDER}
  target_directory: {FOLDER}

build:
  number: 0
  # It needs no Python of its own: a recipe runs it with the one that it builds or tests with.
  noarch: generic
  script:
    - if: unix
      then:
        - mkdir -p "${{PREFIX}}/share"
        - cp -R {FOLDER} "${{PREFIX}}/share/"
      else:
        - xcopy /E /I {FOLDER} "%PREFIX%\\share\\{FOLDER}"

tests:
  - package_contents:
      files:
        - {INSTALLED_FOLDER}/__main__.py
        - {INSTALLED_FOLDER}/toolchain/gpu.h

about:
  homepage: https://recipe-gen.example
  summary: {SUMMARY}
  license: MIT
  license_file: {FOLDER}/LICENSE
"""


def files(maintainers: Sequence[str]) -> dict[str, str]:
    extra = yaml_text.dump({"extra": {"recipe-maintainers": list(maintainers)}})
    sources = {f"{FOLDER}/{name}": text for name, text in runtime_files.all_sources().items()}
    return {"recipe.yaml": f"{_RECIPE}\n{extra}", **sources}
