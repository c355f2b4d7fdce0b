"""The reference tables and the JSON schema, which scripts/generate_docs.py writes."""

import json
from pathlib import Path

import jsonschema
import pytest
import tomli

from doc_pages import code_blocks
from recipe_gen.errors import InputError
from recipe_gen.model import loading
from scripts import generate_docs
from support import ROOT

SCHEMA = json.loads((ROOT / "docs/reference/recipe-gen.schema.json").read_text())
MANIFESTS = [
    ROOT / "recipe-gen.toml",
    *sorted(ROOT.glob("tests/projects/*/recipe-gen.toml")),
    *sorted(ROOT.glob("tests/recipe_gen/data/manifest_*.toml")),
]
SMALLEST, _SCHEMA_COMMENT, *EXAMPLES = (
    block.text for block in code_blocks(ROOT / "docs/reference/manifest.md")
)


def schema_accepts(text):
    # Editors give a validator TOML's dates as text.
    document = json.loads(json.dumps(tomli.loads(text), default=str))
    return jsonschema.Draft7Validator(SCHEMA).is_valid(document)


def recipe_gen_accepts(text):
    try:
        loading.parse(text, Path("recipe-gen.toml"))
    except InputError:
        return False
    return True


def test_the_generated_files_are_current():
    files = generate_docs.generated_files()
    stale = [path.name for path, text in files.items() if path.read_text() != text]
    assert stale == [], "Run `python -m scripts.generate_docs`."


def test_the_schema_is_valid():
    jsonschema.Draft7Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_schema_accepts_the_repositorys_manifests(path):
    assert schema_accepts(path.read_text())


@pytest.mark.parametrize(
    "addition",
    [
        "",
        *EXAMPLES,
        'if = "cuda"',
        '[requirements]\nhost = "numpy"',
        '[requirements]\nhost = { if = "osx", then = [{ if = "arm64", then = "a", else = [] }] }',
        "[requirements]\nbuild = [{ jinja = \"{{ compiler('rust') }}\" }]",
        '[build]\nskip = "win"\ndemote = ["cpu", "osx"]\nruntime = "required"',
        '[matrix]\nplatform = "linux-64"\ncross = []\ntorch = "2.10"',
        '[matrix]\nplatform = ["linux-64", "win-64"]\ntorch = { none = "2.10", "12.6" = "2.5" }',
        '[switches.all]\nA = ["1", { if = "cuda", then = { expand = "$PREFIX" } }]',
        "[debian]\ndate = 2026-02-03",
    ],
)
def test_both_accept_what_people_write(addition):
    assert recipe_gen_accepts(SMALLEST + addition)
    assert schema_accepts(SMALLEST + addition)


@pytest.mark.parametrize(
    "addition",
    [
        "device_code = false",
        'device-code = "no"',
        'variants = "gpu"',
        "[matrix]\ncuda = [12.9]",
        "[matrix]\ncuda = []",
        '[matrix]\ncuda = "12.9"',
        '[forcing]\nparts = ["linker"]',
        '[requirements]\nhost = [{ if = "cuda" }]',
        '[requirements]\nhost = [{ if = "cuda", then = "a", otherwise = "b" }]',
        '[requirements]\nhost = [{ expand = "$A" }]',
        "[switches.cuda]\nFORCE_CUDA = 1",
        '[[outputs]]\nname = "more"\nbuild.runtime = "required"',
        '[[waivers]]\nrule = "ptx-only"',
    ],
)
def test_both_refuse_a_bad_addition(addition):
    assert not recipe_gen_accepts(SMALLEST + addition)
    assert not schema_accepts(SMALLEST + addition)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("manifest-version = 1", "manifest-version = 2"),
        ('version = "1.0"', "version = 1.0"),
        ('license = "MIT"', ""),
        ('license = "MIT"', 'license = "MIT"\nbuild-number = -1'),
        ("[[modules]]", "[modules]"),
    ],
)
def test_both_refuse_a_bad_edit(old, new):
    assert not recipe_gen_accepts(SMALLEST.replace(old, new))
    assert not schema_accepts(SMALLEST.replace(old, new))
