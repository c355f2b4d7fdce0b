"""Random conditions mean the same to conda-build, rattler-build, bash and plain Python."""

import json
import operator
import random

import pytest

from feedstocks import rendered
from support import build_environment, edit

COMPARE = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
WORDS = ["cpu", "cuda", "rocm", "linux", "osx", "x86_64", "aarch64", "linux-64", "cross"]


def numbers(version):
    return tuple(map(int, version.split(".")))


def draw(rng, depth=0):
    """A condition, and the function of a build's facts that it should be."""
    kinds = ["word", "cuda", "cuda", "python", "key", "key"]
    if depth < 2:
        kinds += ["not", "and", "or"] * 2
    kind = rng.choice(kinds)
    if kind == "word":
        word = rng.choice(WORDS)
        return rng.choice([word, word.upper()]), lambda facts: word in facts["words"]
    if kind == "key":
        sign, value = rng.choice(["==", "!="]), rng.choice(["mkl", "3"])
        key = rng.choice(["blas_impl", "level", "unset"])
        return f'{key} {sign} "{value}"', lambda facts: COMPARE[sign](facts.get(key), value)
    if kind in ("cuda", "python"):
        versions = {
            "cuda": ["12", "13", "12.9", "13.0", "13.4", "13.10"],
            "python": ["3.9", "3.12"],
        }
        sign, bound = rng.choice(list(COMPARE)), rng.choice(versions[kind])
        size = len(numbers(bound))
        return (
            f"{kind}{sign}{bound}",
            lambda facts: (
                facts[kind] != "None" and COMPARE[sign](numbers(facts[kind])[:size], numbers(bound))
            ),
        )
    (left, is_left), (right, is_right) = draw(rng, depth + 1), draw(rng, depth + 1)
    if kind == "not":
        return f"not ({left})", lambda facts: not is_left(facts)
    join = all if kind == "and" else any
    return f"({left}) {kind} ({right})", lambda facts: join([is_left(facts), is_right(facts)])


RNG = random.Random(0)
DRAWN = [draw(RNG) for _ in range(60)]
CUDAS = ["None", "12.9", "13.4", "13.10"]


def expected(cuda, python, platform="linux-64"):
    words = {"cpu" if cuda == "None" else "cuda", "linux", platform}
    words.add("x86_64" if platform == "linux-64" else "aarch64")
    facts = {"words": words, "cuda": cuda, "python": python, "blas_impl": "mkl", "level": "3"}
    return {f"c{number}" for number, (_, holds) in enumerate(DRAWN) if holds(facts)}


def entries(template):
    """A TOML list with an entry for each drawn condition. `template` takes its number."""
    rows = (
        f"{{ if = {json.dumps(text)}, then = {template.format(n)} }}"
        for n, (text, _) in enumerate(DRAWN)
    )
    return f"[{', '.join(rows)}]"


@pytest.mark.parametrize("form", ["meta", "v1"])
def test_in_a_recipe(cli, project, form):
    edit(project, "[requirements]", "[requirements]\nrun = " + entries('"c{}"'))
    assert cli("render", project, "--format", form, "--cuda", ",".join(CUDAS))[0] == 0
    with project.with_name("conda_build_config.yaml").open("a") as pinning:
        pinning.write("blas_impl:\n  - mkl\nlevel:\n  - 3\n")
    run_requirements = {row["variant"]: row["run"] for row in rendered(project.parent)}
    assert len(run_requirements) == len(CUDAS)
    for cuda in CUDAS:
        run = run_requirements["cpu" if cuda == "None" else f"cuda{cuda.replace('.', '')}"]
        assert {name for name in run if name[1:].isdigit()} == expected(cuda, "3.12")


@pytest.mark.parametrize("place", ["steps", "switches"])
def test_in_a_script_even_for_releases_that_were_not_rendered(cli, project, place):
    if place == "steps":
        edit(project, "[matrix]", "[build]\nbefore = " + entries('"export c{}=1"') + "\n[matrix]")
    else:
        rows = (
            f'c{n} = {{ if = {json.dumps(text)}, then = "1" }}' for n, (text, _) in enumerate(DRAWN)
        )
        edit(project, "[[modules]]", "[switches.all]\n" + "\n".join(rows) + "\n[[modules]]")
    flags = ("--cuda", "none,12.9,13.0", "--platform", "linux-64,linux-aarch64")
    assert cli("render", project, *flags)[0] == 0
    for cuda in CUDAS:
        for python, platform in [("3.9", "linux-64"), ("3.13", "linux-aarch64")]:
            env = build_environment(
                project,
                cuda,
                PY_VER=python,
                target_platform=platform,
                build_platform=platform,
                blas_impl="mkl",
                level="3",
            )
            assert {name for name in env if name[1:].isdigit()} == expected(cuda, python, platform)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it ends too early"),
        ("cuda and", "it ends too early"),
        ("windows", "'windows' is not one of cpu, cuda"),
        ("cuda linux", "expected `and` or `or` before 'linux'"),
        ("(cuda linux)", "a bracket is not closed"),
        ("python >= 3", "'3' is no version of python"),
        ("blas_impl == mkl", "compare a variant key with plain text"),
        ('a == "$(id)"', "compare a variant key with plain text"),
        ("not " * 60 + "cuda", "at most 200 characters"),
    ],
)
def test_bad_conditions_are_named_with_their_place(cli, project, text, message):
    edit(project, '"setuptools"', f'"setuptools", {{ if = {json.dumps(text)}, then = "a" }}')
    code, _, error = cli("render", project)
    assert (code, "`requirements.host[1].if`" in error, message in error) == (2, True, True), error
