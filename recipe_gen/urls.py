"""URLs that may hold credentials. Only the parts known to be public are ever printed or stored."""

import re
import urllib.parse
from collections.abc import Iterable

HIDDEN = "***"
MALFORMED = "is not a valid URL. In a password, write / as %2F, # as %23 and ? as %3F."

# Query and fragment parameters that say which file is wanted, on the common forges and file hosts.
# Any other may be a token or a signature.
_PUBLIC_PARAMETERS = frozenset(
    {
        *("ref", "ref_type", "rev", "sha", "tag", "branch", "at", "version", "v"),
        *("file", "filename", "name", "path", "prefix", "format", "type", "id", "lang"),
        *("download", "dl", "raw", "inline", "use_mirror", "viasf", "api-version", "tab"),
        *("a", "h", "p", "sf"),  # gitweb
        *("subdirectory", "egg", "sha256", "md5"),  # pip
    }
)
_PARTS = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*://)(?P<authority>[^/?#]*)(?P<path>[^?#]*)"
    r"(?:\?(?P<query>[^#]*))?(?:#(?P<fragment>.*))?",
    re.DOTALL,
)
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")
_CONDA_TOKEN = re.compile(r"/t/([^/]{8,})(/.*)")
# It ends before a space, a closing mark, or the next URL of a list.
_URL_IN_TEXT = re.compile(
    r"\b[A-Za-z][\w+.-]{0,30}://(?:(?![,;|][\w+]{1,30}://)[^\s\"<>])*(?<![\"'`.,;:)\]])"
)

_EVIDENT_SECRET = re.compile(
    r"(?i)https?://(?:[^/@:]*:)?([^/@]+)@"
    r"|[?&][\w-]*(?:token|key|secret|sig|signature|password|auth|credential)=([^&]+)"
)
_VARIABLE = re.compile(r"\$|\{\{|%[A-Za-z_]\w{2,}%")  # of bash, Jinja or cmd


def _public_parameters(text: str) -> str:
    parameters = re.findall(r"([&;]?)([^&;]+)", text)
    kept = [
        separator + parameter
        for separator, parameter in parameters
        if parameter.partition("=")[0].lower() in _PUBLIC_PARAMETERS
    ]
    return "".join(kept).lstrip("&;")


def _public_path(path: str, secret_folders: frozenset[str]) -> str:
    token = _CONDA_TOKEN.fullmatch(path)
    if token and token[1] not in token[2]:  # /t/tinykernels/tinykernels-1.0.tar.gz has no token
        path = token[2]
    folders = path.split("/")
    return "/".join(
        HIDDEN if urllib.parse.unquote(name) in secret_folders else name for name in folders
    )


def _host(authority: str) -> str:
    return authority.rpartition("@")[2]


def _public(text: str, secret_folders: frozenset[str]) -> str:
    parts = _PARTS.fullmatch(text)
    if parts is None:  # a path, or git@host:path
        return text
    scheme = parts["scheme"]
    login, _, host = parts["authority"].rpartition("@")
    if not _HOST_AND_PORT.fullmatch(host):
        # What follows the colon is no port, so it starts a password that holds /, ? or #.
        _, at_sign, rest = text[parts.end("authority") :].partition("@")
        return _public(scheme + rest, secret_folders) if at_sign else scheme + HIDDEN
    if login and "ssh" in scheme.lower():  # ssh's user is an account; the secret is a key
        host = f"{login.partition(':')[0]}@{host}"

    public = scheme + host + _public_path(parts["path"], secret_folders)
    if query := _public_parameters(parts["query"] or ""):
        public += f"?{query}"
    fragment = parts["fragment"] or ""
    if "=" in fragment:
        fragment = _public_parameters(fragment)
    return f"{public}#{fragment}" if fragment else public


class Url:
    """`str`, `repr` and f-strings leave out the login, tokens and signatures. `reveal` has them.

    `secret_folders` names parts of the path that may be tokens too. They are shown as ***.
    """

    __slots__ = ("_public", "_whole", "secret_folders")

    def __init__(self, text: str, secret_folders: Iterable[str] = ()) -> None:
        self.secret_folders = frozenset(secret_folders)
        self._whole = text
        self._public = _public(text, self.secret_folders)

    def reveal(self) -> str:
        """The whole URL, to make a request with."""
        return self._whole

    @property
    def has_credentials(self) -> bool:
        return self._public != self._whole

    @property
    def has_secret_path(self) -> bool:
        """If so, `str` gives a name for messages, and no address."""
        return HIDDEN in self._public

    @property
    def is_malformed(self) -> bool:
        """Another program would take a part of its password for the port, and print that."""
        parts = _PARTS.fullmatch(self._whole)
        return parts is not None and not _HOST_AND_PORT.fullmatch(_host(parts["authority"]))

    def with_text(self, text: str) -> "Url":
        """Another URL that is made from this one's text, and so has the same secrets."""
        return Url(text, self.secret_folders)

    def hide_in(self, text: str) -> str:
        """Another program's output, without this URL's credentials or those of any other."""
        text = text.replace(self._whole, self._public)
        return _URL_IN_TEXT.sub(lambda url: _public(url[0], self.secret_folders), text)

    def __str__(self) -> str:
        return self._public

    def __repr__(self) -> str:
        return f"Url({self._public!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and self._whole == other._whole

    def __hash__(self) -> int:
        return hash(self._whole)


def has_evident_secret(text: str) -> bool:
    """For free text, such as a build step, which cannot be cut: is a URL in it sure to have one?"""
    for url in _URL_IN_TEXT.findall(text):
        secrets = [match[1] or match[2] for match in _EVIDENT_SECRET.finditer(url)]
        if any(not _VARIABLE.search(secret) for secret in secrets):
            return True
    return False


def hide_credentials(text: str) -> str:
    """For text that others wrote, such as a log: each URL in it is cut to its public parts."""
    return _URL_IN_TEXT.sub(lambda url: str(Url(url[0])), text)
