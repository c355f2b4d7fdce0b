"""Whether a package holds what its metadata lists, and anything that can be judged at all."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.file_lists import FileList
from recipe_gen.audit.expectations import Expectations
from recipe_gen.audit.finding import Finding, Severity, Unchecked, short_list

_LIBRARY = re.compile(r".*\.(so[.\d]*|pyd|dll)")
# The builders of conda and Debian packages remove or replace these after pip has listed them.
_INSTALLER_FILES = re.compile(r".*\.dist-info/(direct_url\.json|INSTALLER|REQUESTED)|.*\.pyc")


def _is_behind_link(path: str, package: Package) -> bool:
    """A link to a folder leads to files that another package may install."""
    return any(str(parent) in package.links for parent in PurePosixPath(path).parents)


def _absent_paths(package: Package, file_list: FileList, present: set[str]) -> list[str]:
    return [p for p in file_list.paths if p not in present and not _is_behind_link(p, package)]


def _is_removed_on_purpose(path: str, package: Package) -> bool:
    """For a file that pip installed while a conda or Debian package was built."""
    if _INSTALLER_FILES.fullmatch(path):
        return True
    # The __init__.py of a namespace, such as backports, comes from the package of that name.
    namespace = re.search(r"-packages/(\w+)/__init__\.py$", path)
    return bool(namespace and package.metadata and namespace[1] in package.metadata.depends)


def _may_be_split(package: Package, expected: Expectations) -> bool:
    """Whether the files of one build may have been shared out among several packages."""
    if expected.has_sibling_outputs:
        return True
    if not package.metadata:
        return False
    # Such packages depend on each other at exactly their own version.
    upstream_version = re.findall(r"^(?:\d+:)?([\d.]*)", package.metadata.version)[0]
    entries = [entry for group in package.metadata.depends.values() for entry in group]
    return any(entry.versions == f"=={upstream_version}" for entry in entries)


def missing_file(package: Package, expected: Expectations) -> Iterator[Finding]:
    accounted_for = {name.rstrip("/") for name in package.files}
    is_repackaged = package.metadata is not None and package.metadata.kind != "wheel"
    # The package's own list comes first, so that a file that both lack is reported with that.
    for file_list in sorted(package.file_lists, key=lambda listing: listing.is_record):
        absent = _absent_paths(package, file_list, accounted_for)
        severity: Severity = "error"
        if file_list.is_record and is_repackaged:
            absent = [path for path in absent if not _is_removed_on_purpose(path, package)]
            if _may_be_split(package, expected):
                severity = "warning"
        if absent:
            accounted_for.update(absent)
            yield Finding(
                file_list.source,
                evidence=f"It lists {short_list(absent)}, which the package does not hold.",
                affects="Everyone who needs such a file. An installer may also refuse the package.",
                cure="Find the step that drops files after the list is written, such as a filter "
                "or a repack. If that is meant, take them off the list too.",
                severity=severity,
                names=absent,
            )


def _why_nothing_was_examined(package: Package) -> str | None:
    if package.code_files:
        return None
    metadata = package.metadata
    unsupported = package.unsupported
    if metadata and (metadata.is_pure or metadata.machines):
        # A program for another platform is only data to it.
        unsupported = list(filter(_LIBRARY.fullmatch, unsupported))
    if unread := unsupported + package.unreadable:
        return f"Its only native files cannot be read: {short_list(unread)}."
    if not metadata:
        return "It holds no package, no native file and no GPU code."
    if metadata.has_abi_tag:
        return "Its tag says that it holds extension modules, and it has no native file."
    if not package.file_lists:
        return "It has no native file, and no list of files to check."
    return None  # it may well have no native code, and its files are checked against the list


def nothing_examined(package: Package, expected: Expectations) -> Iterator[Finding | Unchecked]:
    # Where GPU code is expected and surely absent, no-device-code says so.
    is_reported = expected.gpu_claim and not package.unreadable and not package.unsupported
    evidence = _why_nothing_was_examined(package)
    if evidence and expected.must_be_examined and not is_reported:
        yield Finding(
            package.title,
            evidence=evidence,
            affects="Everyone who relies on this audit: it proves nothing.",
            cure="Audit what the build wrote for 64-bit Linux or Windows. If this is that, look in "
            "the build's log for an extension that was skipped.",
        )
    if package.unsupported:
        names = short_list(package.unsupported)
        yield Unchecked(f"{names}: only the 64-bit files of Linux and Windows are read.")
    if package.archives:
        yield Unchecked(f"what is inside {short_list(package.archives)}.")
