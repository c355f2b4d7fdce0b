"""Whether a package holds what its metadata says, and anything that can be judged at all."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.file_lists import FileList
from recipe_gen.audit.finding import Finding, Unchecked, some
from recipe_gen.audit.promises import Promises

_LIBRARY = re.compile(r".*\.(so[.\d]*|pyd|dll)")
# The builders of conda and Debian packages remove or replace these after pip has listed them.
_INSTALLER_FILES = re.compile(r".*\.dist-info/(direct_url\.json|INSTALLER|REQUESTED)|.*\.pyc")


def _absent(package: Package, file_list: FileList, present: set[str]) -> list[str]:
    """A path through a link to a folder leads to files that another package may install."""
    absent = (path for path in file_list.paths if path not in present)
    return [
        path
        for path in absent
        if not any(str(parent) in package.links for parent in PurePosixPath(path).parents)
    ]


def _is_removed_on_purpose(path: str, package: Package) -> bool:
    """Of a file that pip installed while a conda or Debian package was built."""
    if _INSTALLER_FILES.fullmatch(path):
        return True
    # The __init__.py of a namespace, such as backports, comes from the package of that name.
    namespace = re.search(r"-packages/(\w+)/__init__\.py$", path)
    return bool(namespace and package.metadata and namespace[1] in package.metadata.depends)


def _is_split(package: Package, promises: Promises) -> bool:
    """Whether the files of one build may have been shared out among several packages."""
    about = package.metadata
    if not about:
        return False
    if promises.is_one_of_several:
        return True
    upstream_version = re.match(r"(\d+:)?([\d.]*)", about.version)
    exact = f"=={upstream_version[2]}" if upstream_version else None
    return any(need.versions == exact for listed in about.depends.values() for need in listed)


def missing_file(package: Package, promises: Promises) -> Iterator[Finding]:
    accounted_for = {name.rstrip("/") for name in package.files}
    is_repackaged = package.metadata is not None and package.metadata.kind != "wheel"
    # The package's own list comes first, so that a file that both lack is reported with that.
    for file_list in sorted(package.file_lists, key=lambda each: each.is_record):
        absent = _absent(package, file_list, accounted_for)
        severity = "error"
        if file_list.is_record and is_repackaged:
            absent = [path for path in absent if not _is_removed_on_purpose(path, package)]
            if _is_split(package, promises):
                severity = "warning"
        if absent:
            accounted_for.update(absent)
            yield Finding(
                file_list.source,
                f"It lists {some(absent)}, which the package does not hold.",
                "Everyone who needs such a file. An installer may also refuse the package.",
                "Find the step that drops files after the list is written, such as a filter or a "
                "repack. If that is meant, take them off the list too.",
                severity,
                absent,
            )


def _why_nothing_was_examined(package: Package) -> str | None:
    if package.holders:
        return None
    unread = package.unsupported + package.unread
    if package.metadata and (package.metadata.is_pure or package.metadata.machines):
        # A program for another platform is only data to it.
        unread = list(filter(_LIBRARY.fullmatch, package.unsupported)) + package.unread
    if unread:
        return f"Its only native files cannot be read: {some(unread)}."
    if package.metadata and package.metadata.has_abi_tag:
        return "Its tag says that it holds extension modules, and it has no native file."
    if package.metadata and package.file_lists:
        return None  # it may well have no native code, and its files are checked against the list
    if package.metadata:
        return "It has no native file, and no list of files to check."
    return "It holds no package, no native file and no GPU code."


def nothing_examined(package: Package, promises: Promises) -> Iterator[Finding | Unchecked]:
    # Where GPU code is promised and surely absent, no-device-code says so.
    is_reported = promises.gpu_claim and not (package.unread or package.unsupported)
    evidence = _why_nothing_was_examined(package)
    if evidence and promises.must_be_examined and not is_reported:
        yield Finding(
            package.title,
            evidence,
            "Everyone who relies on this audit: it proves nothing.",
            "Audit what the build wrote for 64-bit Linux or Windows. If this is that, look in the "
            "build's log for an extension that was skipped.",
        )
    if package.unsupported:
        names = some(package.unsupported)
        yield Unchecked(f"{names}: only the 64-bit files of Linux and Windows are read.")
    if package.archives:
        yield Unchecked(f"what is inside {some(package.archives)}.")


RULES = (nothing_examined, missing_file)
