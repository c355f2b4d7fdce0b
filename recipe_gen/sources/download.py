"""Makes requests with pip's certificates, proxy and logins."""

import contextlib
import hashlib
import os
import ssl
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from recipe_gen import limits
from recipe_gen.errors import InputError
from recipe_gen.sources import path_tokens, pip_settings
from recipe_gen.urls import MALFORMED, Url

if TYPE_CHECKING:  # they take long to import, and a local source needs neither
    import httpx
    from unearth.fetchers import PyPIClient

_ADVICE = {
    401: " Check the credentials in the URL, in pip's configuration or in ~/.netrc.",
    403: " Check that your credentials give access to it.",
}


class DownloadError(InputError):
    def __init__(self, url: Url, reason: str, status: int | None = None) -> None:
        super().__init__(f"{url} could not be downloaded: {reason}")
        self.status = status


def index_urls() -> list[Url]:
    """The indexes that pip asks. The main one comes first."""
    import unearth

    main = pip_settings.setting("index-url").split()
    if not main:
        main = [source["url"] for source in unearth.PackageFinder().sources]
    texts = [*main, *pip_settings.setting("extra-index-url").split()]
    texts = [text if "://" in text else Path(text).resolve().as_uri() for text in texts]
    return [Url(text, path_tokens.in_index(text)) for text in texts]


def _host(url: str) -> str:
    return url.partition("://")[2].partition("/")[0].rpartition("@")[2]


def file_url(text: str) -> Url:
    """The URL of a file, knowing which of its folders may be tokens."""
    tokens = path_tokens.in_file_url(text)
    for index in index_urls():
        if _host(index.reveal()) == _host(text):
            tokens |= index.secret_folders
    return Url(text, tokens)


def _certificates() -> ssl.SSLContext:
    import httpx

    context = httpx.create_ssl_context()
    context.load_default_certs()
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE", "")
    trusted = os.path.expanduser(pip_settings.setting("cert") or bundle)
    client = os.path.expanduser(pip_settings.setting("client-cert"))
    try:
        if os.path.isdir(trusted):
            context.load_verify_locations(capath=trusted)
        elif trusted:
            context.load_verify_locations(cafile=trusted)
        if client:
            context.load_cert_chain(client)
    except OSError as error:
        names = " or ".join(filter(None, [trusted, client]))
        raise InputError(f"pip's certificate {names} cannot be read: {error.strerror}.") from None
    return context


def session() -> "PyPIClient":
    import httpx
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    proxy = pip_settings.setting("proxy")
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    timeout = pip_settings.setting("timeout") or pip_settings.setting("default-timeout") or "15"
    can_ask = sys.stdin.isatty() and not pip_settings.is_on("no-input")
    auth = MultiDomainBasicAuth(can_ask, [url.reveal() for url in index_urls()])
    certificates = _certificates()
    trusted_hosts = pip_settings.setting("trusted-host").split()
    try:
        return PyPIClient(
            trusted_hosts=trusted_hosts,
            verify=certificates,
            proxy=proxy or None,
            timeout=float(timeout),
            follow_redirects=True,
            auth=auth,
        )
    except (httpx.InvalidURL, ValueError):  # whose text can be a piece of a proxy's password
        raise InputError("the proxy or the timeout in pip's settings is not valid.") from None


@contextlib.contextmanager
def response(url: Url, headers: dict[str, str]) -> Iterator["httpx.Response"]:
    """A successful response, whose body is yet to be read."""
    import httpx

    try:
        with session() as client, client.stream("GET", url.reveal(), headers=headers) as answer:
            if not answer.is_success:
                status = answer.status_code
                reason = f"the server answered {status} {answer.reason_phrase}."
                raise DownloadError(url, reason + _ADVICE.get(status, ""), status)
            yield answer
    except (httpx.InvalidURL, ValueError):  # whose text can be a piece of the password
        raise DownloadError(url, f"it {MALFORMED}") from None
    except httpx.HTTPError as error:
        raise DownloadError(url, url.hide_in(str(error) or type(error).__name__)) from None


def file_name(url: Url) -> str:
    """As the URL has it, and never a token."""
    path = urllib.parse.unquote(urllib.parse.urlsplit(str(url)).path)
    name = Path(path).name
    return name if name not in ("", "..") else "archive"


def save(url: Url, folder: Path) -> Path:
    archive = folder / file_name(url)
    # The raw bytes: some servers declare a .tar.gz as gzip-encoded, and its hash is of the file.
    with response(url, {"Accept-Encoding": "identity"}) as answer, archive.open("wb") as file:
        chunks = ((chunk, "", len(chunk)) for chunk in answer.iter_raw(2**20))
        file.writelines(limits.checked(archive, chunks))
    return archive


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def serves(url: Url, archive: Path) -> bool:
    """Whether this URL leads to the same bytes."""
    with tempfile.TemporaryDirectory(prefix="recipe-gen-") as folder:
        try:
            return sha256(save(url, Path(folder))) == sha256(archive)
        except DownloadError:
            return False


def public_address(url: Url, archive: Path) -> str | None:
    """What a recipe can fetch this download from, if there is such a URL with no token in it.

    A login does not count against a URL, since the builders read theirs from ~/.netrc.
    """
    if url.has_secret_path:
        return None
    parts = urllib.parse.urlsplit(url.reveal())
    without_login = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if str(url) == without_login or serves(Url(str(url)), archive):
        return str(url)
    return None
