"""debian/changelog, which is generated only until the packager takes it over."""

import datetime
import email.utils
import re

from recipe_gen.errors import InputError
from recipe_gen.files.output import MARK, is_generated
from recipe_gen.formats.debian import names
from recipe_gen.model.manifest import Manifest

FILE_NAME = "debian/changelog"


def is_native(manifest: Manifest) -> bool:
    """Whether the source is a folder, with no upstream archive. Its version has no revision."""
    return manifest.sources[0].sha256 is None


def _full_version(manifest: Manifest) -> str:
    version, build_number = names.version(manifest.package.version), manifest.package.build_number
    if not is_native(manifest):
        return f"{version}-{build_number + 1}"
    return f"{version}+build{build_number}" if build_number else version


def text(manifest: Manifest) -> str:
    date = datetime.datetime.combine(manifest.debian.date, datetime.time(), datetime.timezone.utc)
    return (
        f"{names.source_package(manifest)} ({_full_version(manifest)}) UNRELEASED; urgency=medium\n"
        "\n"
        f"  * {MARK}.\n"
        "\n"
        f" -- {names.maintainer(manifest)}  {email.utils.format_datetime(date)}\n"
    )


def is_maintained_by_hand(changelog: str) -> bool:
    """Whether someone has written it, added to it or released it."""
    has_more_items = changelog.count("\n  * ") > 1
    is_released = " UNRELEASED;" not in changelog
    return not is_generated(changelog) or has_more_items or is_released


def check_version(changelog: str, manifest: Manifest) -> None:
    """dpkg takes the version from the changelog, and would put it on another release's files."""
    newest = re.match(r"\s*\S+ \(([^)]+)\)", changelog)
    version = names.version(manifest.package.version)
    # A packager may add an epoch, a revision, or a suffix such as +dfsg.
    same_release = rf"(\d+:)?{re.escape(version)}([-+~.](?!\d).*|-.*)?"
    if newest and not re.fullmatch(same_release, newest[1]):
        revision = "" if is_native(manifest) else "-1"
        raise InputError(
            f"{FILE_NAME} is at {newest[1]}, and the manifest at {version}. You have edited it, "
            f"so add the next entry yourself: dch --newversion {version}{revision}"
        )
