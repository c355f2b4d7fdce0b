import functools
import json
import os
import shutil

import pytest
import tomli

import drafts
import indexes
from feedstocks import Upstream, serving
from recipe_gen.cli import main
from support import TINY, recipe_gen


@pytest.fixture
def project(tmp_path):
    """The manifest of a copy of the tiny project."""
    return shutil.copytree(TINY, tmp_path / "tiny") / "recipe-gen.toml"


@pytest.fixture
def upstream(tmp_path):
    (tmp_path / "served").mkdir()
    with serving(tmp_path / "served") as url:
        yield Upstream(tmp_path / "served", url)


@pytest.fixture
def server(monkeypatch):
    """A package index, and the only one that pip is configured for."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    with indexes.running() as index:
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/simple")
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", index.url)
        yield index


@pytest.fixture
def forced(tmp_path):
    """Runs a command under `exec`, and gives what it printed."""

    def call(*command, arch="8.0 10.0", cwd=tmp_path, **options):
        flags = ("--cuda", "13.0", "--arch", arch)
        return recipe_gen("exec", *flags, "--", *command, cwd=cwd, **options).stdout

    return call


@pytest.fixture
def fast_env(tmp_path_factory):
    """A cache and a toolchain folder of the test's own, under a name short enough for a socket."""
    folder = tmp_path_factory.mktemp("t")
    return {"TMPDIR": str(folder), "SCCACHE_DIR": str(folder / "cache")}


@pytest.fixture
def fast(tmp_path, fast_env):
    """As `forced`, under `exec --fast`."""

    def call(*command, arch="8.0 10.0", cwd=tmp_path, env=None, **options):
        flags, env = ("--fast", "--arch", arch), fast_env | (env or {})
        return recipe_gen("exec", *flags, "--", *command, cwd=cwd, env=env, **options).stdout

    return call


@pytest.fixture
def cli(capsys):
    """Runs recipe-gen, and gives its exit code, stdout and stderr."""

    def call(*args):
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


@pytest.fixture
def audit(cli):
    """Runs the audit, and gives its JSON."""

    def call(*arguments):
        code, out, error = cli("audit", *arguments, "--json")
        assert code in (0, 1), error
        report = json.loads(out)
        assert report["ok"] == (code == 0)
        return report

    return call


@pytest.fixture
def source(tmp_path):
    """Writes a project for `init`, with this end of a setup.py and these other files."""
    return functools.partial(drafts.write, tmp_path / "source")


@pytest.fixture
def init(cli, tmp_path):
    """The drafted manifest, once it is known to render."""

    def call(source, renders=True):
        code, _, error = cli("init", source, "-o", tmp_path / "out", "--force")
        assert code == 0, error
        text = (tmp_path / "out/recipe-gen.toml").read_text()
        code, _, error = cli("render", tmp_path / "out")
        assert code == (0 if renders else 2), error + text
        return tomli.loads(text) | {"text": text}

    return call
