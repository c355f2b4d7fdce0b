"""recipe-gen, installed away from its checkout."""

import sys

import pytest

from support import ROOT, checkout, render, run, snapshot


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
@pytest.mark.long
def test_renders_as_it_does_in_the_checkout(origin, tmp_path):
    source = checkout(tmp_path / "source")
    if origin == "wheel":  # by way of the sdist
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "venv/bin/python",
        "install",
        requirement,
    )

    run(
        tmp_path / "venv/bin/recipe-gen",
        "render",
        ROOT,
        "--cuda",
        "11.2",
        "-o",
        "installed",
        cwd=tmp_path,
    )
    render(ROOT, "--cuda", "11.2", "-o", tmp_path / "expected")
    assert snapshot(tmp_path / "installed") == snapshot(tmp_path / "expected") != {}
