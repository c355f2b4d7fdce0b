"""Reading a package index as its specifications and pip do."""

import json
import ssl

import pytest
import tomli
from packaging.requirements import Requirement

import indexes
from recipe_gen.errors import InputError
from recipe_gen.model.sources import following
from recipe_gen.sources import download, index
from recipe_gen.urls import Url
from support import TINY, edit, run

HASHED = "/packages/ab/cd/" + "e" * 60


@pytest.fixture
def chosen(tmp_path):
    """The name of the sdist that a requirement gets, and the notices."""

    def call(requirement):
        sdist, notices = index.release(Requirement(requirement), tmp_path)
        return sdist.archive.name, " ".join(notices)

    return call


@pytest.fixture
def manifest(tmp_path):
    def write(url, sha256):
        path = tmp_path / "recipe-gen.toml"
        path.write_text((TINY / "recipe-gen.toml").read_text())
        edit(path, 'path = "."', f'url = "{url}"\nsha256 = "{sha256}"')
        return path

    return write


def written(path):
    document = tomli.loads(path.read_text())
    return document["package"] | document["source"]


@pytest.mark.parametrize("mark", ["data-yanked", 'data-yanked=""', 'data-yanked="broken" id=a'])
def test_a_yanked_release_is_taken_only_by_its_exact_version(server, chosen, mark):
    server.publish("1.10")
    server.publish("1.11", attributes=mark)
    for requirement in ("my-ops", "my-ops==1.*", "my-ops>=1"):
        assert chosen(requirement) == ("my_ops-1.10.tar.gz", "")
    assert chosen("my-ops==1.11") == (
        "my_ops-1.11.tar.gz",
        "my-ops 1.11 has been yanked from the index.",
    )
    with pytest.raises(InputError, match="but yanked ones"):
        chosen("my-ops>1.10")


def test_a_json_page(server, chosen):
    server.publish("1.10")
    files = [
        {"url": "../../files/my_ops-1.10.tar.gz", "hashes": {}},
        {"url": "../../files/my_ops-1.11.tar.gz", "hashes": {}, "yanked": True},
    ]
    page = json.dumps({"files": files}).encode()
    server.put("/simple/my-ops/", page, Content_Type="application/vnd.pypi.simple.v1+json")
    assert chosen("My.Ops") == ("my_ops-1.10.tar.gz", "")


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
def test_a_failing_index_is_not_an_empty_one(server, chosen, status):
    server.put("/simple/my-ops/", status=status)
    with pytest.raises(InputError, match=f"the server answered {status}"):
        chosen("my-ops")


def test_an_index_that_is_down_does_not_hand_the_name_to_another(server, chosen, monkeypatch):
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{server.url}/mirror/simple")
    server.publish("1.10")
    for status in (403, 404):
        server.put("/mirror/simple/my-ops/", status=status)
        assert chosen("my-ops")[0] == "my_ops-1.10.tar.gz"
    server.put("/mirror/simple/my-ops/", status=503)
    with pytest.raises(InputError, match="503"):
        chosen("my-ops")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PIP_NO_INDEX", "true", "`no-index` is set"),
        ("PIP_INDEX_URL", "http://index.invalid/simple", "is not HTTPS"),
        ("PIP_CERT", "/absent.pem", "/absent.pem cannot be read"),
        ("PIP_TIMEOUT", "soon", "the timeout in pip's settings"),
    ],
)
def test_settings_that_stop_it(server, chosen, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        chosen("my-ops")


def test_redirects_are_followed_and_the_bytes_are_the_files(server, tmp_path):
    content = indexes.sdist("1.10")
    server.put("/old/my_ops-1.10.tar.gz", status=302, Location="/new")
    server.put("/new", content, Content_Encoding="gzip")
    saved = download.save(Url(f"{server.url}/old/my_ops-1.10.tar.gz"), tmp_path)
    assert (saved.name, saved.read_bytes()) == ("my_ops-1.10.tar.gz", content)


def test_pips_certificates(server, chosen, tmp_path, monkeypatch):
    key, certificate, both = (tmp_path / name for name in ("key.pem", "cert.pem", "both.pem"))
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-nodes", "-subj", "/CN=index", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-keyout", key, "-out", certificate),
    )
    both.write_text(key.read_text() + certificate.read_text())
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(both)
    tls.verify_mode = ssl.CERT_REQUIRED
    with indexes.running(tls) as secure:
        secure.publish("1.10")
        monkeypatch.setenv("PIP_INDEX_URL", f"{secure.url}/simple")
        with pytest.raises(InputError, match="CERTIFICATE_VERIFY_FAILED"):
            chosen("my-ops")
        monkeypatch.setenv("PIP_CERT", str(certificate))
        monkeypatch.setenv("PIP_CLIENT_CERT", str(both))
        assert chosen("my-ops")[0] == "my_ops-1.10.tar.gz"


@pytest.mark.parametrize(
    "folder", [HASHED, "/+f/abc/0123456789abc", "/uploads/123e4567-e89b-12d3-a456-426614174000"]
)
def test_no_version_is_put_into_a_url_with_a_hashed_folder(folder):
    url = f"https://files.example{folder}/ops-1.10.tar.gz"
    assert following(url, "1.10") == url
    assert following(url.replace(folder, "/ops"), "1.10").endswith("/ops/ops-{version}.tar.gz")


def test_update_leaves_a_yanked_release_and_passes_over_another(cli, server, manifest):
    sha256 = server.publish("1.10", attributes="data-yanked")
    path = manifest(server.url + "/files/my_ops-{version}.tar.gz", sha256)
    assert cli("update", path)[1].startswith("tiny stays at 1.10")
    newer = server.publish("1.11")
    server.publish("1.12", attributes="data-yanked")
    assert cli("update", path)[0] == 0
    assert (written(path)["version"], written(path)["sha256"]) == ("1.11", newer)


def test_update_follows_a_renamed_sdist(cli, server, manifest):
    """As PEP 625 renamed my-ops-1.10.tar.gz to my_ops-1.11.tar.gz."""
    lasting = "/packages/source/m/my-ops"
    hashes = {}
    for name in ("my-ops-1.10.tar.gz", "my_ops-1.11.tar.gz"):
        hashes[name] = server.publish(name[7:11], f"{HASHED}/{name}")
        server.put(f"{lasting}/{name}", status=302, Location=f"{HASHED}/{name}")
    path = manifest(
        f"{server.url}{lasting}/my-ops-{{version}}.tar.gz", hashes["my-ops-1.10.tar.gz"]
    )
    assert cli("update", path)[0] == 0
    assert written(path)["url"] == f"{server.url}{lasting}/my_ops-{{version}}.tar.gz"
    assert written(path)["sha256"] == hashes["my_ops-1.11.tar.gz"]
