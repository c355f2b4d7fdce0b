"""`update`, against a made-up upstream on a local server."""

import hashlib
import shutil

import pytest
import tomli

from support import edit, run, snapshot


def written(manifest):
    found = tomli.loads(manifest.read_text())
    return found["package"] | found["source"]


@pytest.fixture
def refused(cli):
    def check(manifest, *flags):
        before = snapshot(manifest.parent)
        code, _, error = cli("update", manifest, *flags)
        assert (code, snapshot(manifest.parent)) == (2, before)
        return error

    return check


def test_it_takes_the_newest_stable_tag_and_says_what_came_and_went(cli, upstream, tmp_path):
    manifest = upstream.feedstock(tmp_path / "feedstock")
    edit(manifest, "summary", "build-number = 7  # rebuilt often\nsummary")
    cli("render", manifest, "--format", "v1")
    upstream.release("1.11", needs=["six", "numpy>=1"])
    assert cli("update", manifest)[0] == 0
    before = manifest.read_text()
    upstream.release("1.99")
    sha256 = upstream.release("1.100", modules=["tiny_core"], needs=["numpy>=2", "einops"])
    upstream.release("2.0rc1")

    code, out, _ = cli("update", manifest)
    assert (code, out.splitlines()[0]) == (0, "tiny 1.11 -> 1.100")
    assert {" ".join(line.split()) for line in out.splitlines()} > {
        "went module tiny_kernels <- edit the manifest",
        "came module tiny_core <- edit the manifest",
        "went run requirement six",
        "came run requirement einops <- edit the manifest",
        "changed run requirement numpy >=1 -> numpy >=2 <- edit the manifest",
    }
    old_hash = tomli.loads(before)["source"]["sha256"]
    assert manifest.read_text() == before.replace('"1.11"', '"1.100"').replace(old_hash, sha256)
    assert "build-number = 0  # rebuilt often" in before
    assert sha256 in (tmp_path / "feedstock/recipe/recipe.yaml").read_text()
    assert cli("update", manifest)[1].startswith("tiny stays at 1.100")


def test_a_new_switch_is_reported(cli, upstream, tmp_path):
    manifest = upstream.feedstock(tmp_path / "feedstock")
    probe = 'os.getenv("WITH_GPU") == "1" or __import__("torch").cuda.is_available()'
    upstream.release("1.11", more=f"modules = modules if {probe} else []")
    assert "came    switch WITH_GPU=1" in cli("update", manifest, "--to", "v1.11")[1]


@pytest.mark.parametrize("pinned_by", ["tag", "commit"])
def test_a_git_source(cli, upstream, tmp_path, pinned_by):
    def commit():
        return run("git", "rev-parse", "HEAD", cwd=upstream.work).stdout.strip()

    manifest = upstream.feedstock(tmp_path / "feedstock", f'git = "{upstream.bare}"\nrev = "v1.10"')
    if pinned_by == "commit":
        edit(manifest, "v1.10", commit())
    upstream.release("1.11", modules=["tiny_kernels", "tiny_more"])
    assert "came    module tiny_more" in cli("update", manifest)[1]
    assert written(manifest)["rev"] == {"tag": "v{version}", "commit": commit()}[pinned_by]


def test_an_index_whose_urls_hold_a_hash(cli, refused, upstream, tmp_path, monkeypatch):
    index, links = upstream.url.removesuffix("/team/tiny"), []

    def publish(version):
        sha256 = hashlib.sha256(upstream.archive(version).read_bytes()).hexdigest()
        path = f"packages/ab/cd/{sha256[:60]}/tiny-{version}.tar.gz"
        (upstream.root / path).parent.mkdir(parents=True)
        shutil.copy(upstream.archive(version), upstream.root / path)
        links.append(f'<a href="/{path}#sha256={sha256}">tiny-{version}.tar.gz</a>')
        (upstream.root / "tiny").mkdir(exist_ok=True)
        (upstream.root / "tiny/index.html").write_text("\n".join(links))
        return f"{index}/{path}"

    monkeypatch.setenv("PIP_INDEX_URL", index)
    manifest = upstream.feedstock(tmp_path / "feedstock", 'url = "URL"\nsha256 = "SHA256"')
    edit(manifest, "URL", publish("1.10"))
    upstream.release("1.11")
    url = publish("1.11")
    assert cli("update", manifest)[0] == 0
    assert (written(manifest)["version"], written(manifest)["url"]) == ("1.11", url)

    # Where the index also serves a URL that follows the version, init takes that.
    (lasting := upstream.root / "packages/source/t/tiny").mkdir(parents=True)
    shutil.copy(upstream.archive("1.11"), lasting / "tiny-1.11.tar.gz")
    cli("init", "tiny", "-o", tmp_path / "new")
    assert (
        written(tmp_path / "new/recipe-gen.toml")["url"]
        == f"{index}/packages/source/t/tiny/tiny-1.11.tar.gz"
    )

    links.clear()  # now the name is a stranger's
    upstream.release("1.12")
    publish("1.12")
    assert "Name one with --to" in refused(manifest)
    assert "or also holds a hash" in refused(manifest, "--to", "1.12")


def test_a_folder(cli, refused, upstream, tmp_path):
    manifest = upstream.feedstock(tmp_path / "feedstock", f'path = "{upstream.work}"')
    upstream.release("1.11", modules=["tiny_kernels", "tiny_more"])
    assert "holds version 1.11, not 1.12" in refused(manifest, "--to", "1.12")
    assert "came    module tiny_more" in cli("update", manifest)[1]
    assert written(manifest)["version"] == "1.11"


def test_it_mends_a_version_that_was_changed_without_its_source(cli, upstream, tmp_path):
    manifest = upstream.feedstock(tmp_path / "feedstock")
    edit(manifest, "v{version}", "v1.10")
    cli("render", manifest)
    sha256 = upstream.release("1.11")
    edit(manifest, '"1.10"', '"1.11"')
    assert "recipe-gen update --to 1.11" in cli("render", manifest)[2]
    assert cli("update", manifest, "--to", "1.11")[0] == 0
    assert written(manifest)["sha256"] == sha256


def test_what_it_refuses(refused, upstream, tmp_path):
    manifest = upstream.feedstock(tmp_path / "feedstock")
    assert "could not be downloaded" in refused(manifest, "--to", "7")
    assert "Expected a version" in refused(manifest, "--to", "../7")
    shutil.copy(upstream.archive("1.10"), upstream.archive("1.11"))
    assert "still that of 1.10" in refused(manifest, "--to", "1.11")
    upstream.archive("1.10").write_bytes(b"replaced")
    assert "Find out why it changed" in refused(manifest)
    edit(manifest, "v{version}", "main")
    assert "does not hold the version" in refused(manifest, "--to", "1.11")
