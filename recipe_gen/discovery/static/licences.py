"""A project's licence, as an SPDX expression."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging import licenses
from recipe_gen.discovery.static.scan import read

_FILE_NAME = re.compile(r"(?i)(UN)?LICEN[CS]E|COPYING|NOTICE")
_BSD = "Redistribution and use in source and binary"
# Phrases that all stand in a licence's text. The first match counts.
_PHRASES = {
    "Apache-2.0": ("Apache License", "Version 2.0"),
    "BSL-1.0": ("Boost Software License - Version 1.0",),
    "MIT": ("Permission is hereby granted, free of charge", "The above copyright notice"),
    "BSD-3-Clause": (_BSD, "to endorse or promote"),
    "BSD-2-Clause": (_BSD,),
    "MPL-2.0": ("Mozilla Public License", "2.0"),
    "ISC": ("Permission to use, copy, modify, and/or distribute this software",),
    "Unlicense": ("This is free and unencumbered software",),
}
# GNU's texts name each other, so only the title counts. It does not say "or later".
_GNU_TITLE = re.compile(r"(?i)GNU (AFFERO |LESSER )?GENERAL PUBLIC LICENSE,? Version (\d(?:\.1)?)")
_CREATIVE_COMMONS_TITLE = re.compile(r"(?i)CC[ -](BY(?:[ -](?:NC|SA|ND))*)[ -](\d\.0)")
_TITLE_LENGTH = 1000
# How classifiers and people name a licence. The first match counts.
_INFORMAL_NAMES = {
    "Apache-2.0": r"Apache",
    "MIT": r"\bMIT\b",
    "BSL-1.0": r"Boost",
    "BSD-3-Clause": r"BSD\W*3|3\W*Clause\W*BSD|New BSD",
    "BSD-2-Clause": r"BSD\W*2|2\W*Clause\W*BSD",
    "MPL-2.0": r"(MPL|Mozilla).*2",
    "AGPL-3.0-or-later": r"\bAGPL\W?v?3.*(\+|later)",
    "AGPL-3.0-only": r"\bAGPL\W?v?3",
    "LGPL-3.0-or-later": r"\bLGPL\W?v?3.*(\+|later)",
    "LGPL-3.0-only": r"\bLGPL\W?v?3",
    "LGPL-2.1-or-later": r"\bLGPL\W?v?2.*(\+|later)",
    "LGPL-2.1-only": r"\bLGPL\W?v?2",
    "GPL-3.0-or-later": r"\bGPL\W?v?3.*(\+|later)",
    "GPL-3.0-only": r"\bGPL\W?v?3",
    "GPL-2.0-or-later": r"\bGPL\W?v?2.*(\+|later)",
    "GPL-2.0-only": r"\bGPL\W?v?2",
}


def _licence_files(root: Path, pattern: str) -> list[str]:
    paths = [path for path in root.glob(pattern) if _FILE_NAME.match(path.name) and path.is_file()]
    return sorted(str(path.relative_to(root)) for path in paths)


def find_files(root: Path, declared: Sequence[str]) -> list[str]:
    """Those at the top, or else those that PKG-INFO lists, or else the first in a subfolder."""
    listed = [name for name in declared if (root / name).is_file()]
    return _licence_files(root, "*") or listed or _licence_files(root, "*/*")[:1]


def _from_informal_name(descriptions: Iterable[str]) -> str | None:
    for description in descriptions:
        for identifier, pattern in _INFORMAL_NAMES.items():
            if re.search(pattern, description, re.IGNORECASE):
                return identifier
    return None


def _from_full_text(text: str, informal: str | None) -> str | None:
    """Only the `informal` name can say that a GNU licence allows later versions."""
    text = " ".join(text.split())
    if gnu := _GNU_TITLE.search(text[:_TITLE_LENGTH]):
        initial = gnu[1][0].upper() if gnu[1] else ""
        name = f"{initial}GPL-{float(gnu[2])}"
        return informal if informal and informal.startswith(name) else f"{name}-only"
    if commons := _CREATIVE_COMMONS_TITLE.search(text[:_TITLE_LENGTH]):
        return f"CC-{commons[1].upper().replace(' ', '-')}-{commons[2]}"
    for identifier, phrases in _PHRASES.items():
        if all(phrase in text for phrase in phrases):
            return identifier
    return None


def identify(root: Path, files: list[str], declared: str, classifiers: Sequence[str]) -> str | None:
    """From the project's own expression, or else its licence file, or else its words for it."""
    with contextlib.suppress(licenses.InvalidLicenseExpression):
        return str(licenses.canonicalize_license_expression(declared))
    licence_classifiers = [line for line in classifiers if line.startswith("License")]
    informal = _from_informal_name([declared[:100], *licence_classifiers])
    if not files:
        return _from_full_text(declared, informal) or informal
    if identifier := _from_full_text(read(root / files[0]), informal):
        return identifier
    # An unknown text may be the project's own terms, so a classifier alone is not believed.
    return informal if declared else None
