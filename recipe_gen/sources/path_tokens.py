"""Which folders in a URL's path may be tokens, as some private indexes and file hosts have them."""

import re
import urllib.parse

# The words that indexes and their mirrors are known to put in their own paths.
_INDEX_WORD = re.compile(
    r"\+?simple|pypi|python|pip|packages?|whl|wheels|web|api|legacy|index|root|t"
    r"|artifactory|repository|repos?|projects|groups|_packaging|mirrors?|public|basic"
    r"|proxy|remote|virtual|local|hosted|group|all|cache|org|test|dev|nightly|stable"
    r"|cpu|cu\d+|rocm[\d.]+|v\d|\d{1,10}|"
)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")


def _folders(url: str) -> list[str]:
    match = re.match(r"(?i)https?://[^/]*([^?#]*)", url)
    return [urllib.parse.unquote(name) for name in match[1].split("/")] if match else []


def in_index(url: str) -> set[str]:
    """Each folder of an index's URL that is not made of known words."""
    return {name for name in _folders(url) if not all(map(_INDEX_WORD.fullmatch, name.split("-")))}


def _looks_random(run: str) -> bool:
    """A name such as SparseConvolution3D falls into a few long words, and a token into many."""
    is_hash = re.fullmatch(r"[0-9a-f]+", run)
    return not is_hash and 3 * len(_WORD_OR_NUMBER.findall(run)) > len(run)


def in_file_url(url: str) -> set[str]:
    """Any project's name can be a folder here, so only those that look random are taken."""
    return {name for name in _folders(url)[:-1] if any(map(_looks_random, _LONG_RUN.findall(name)))}
