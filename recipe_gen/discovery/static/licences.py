"""A project's licence, as an SPDX expression."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging import licenses
from recipe_gen.discovery.static.scan import read

_FILE = re.compile(r"(?i)(UN)?LICEN[CS]E|COPYING|NOTICE")
_BSD = "Redistribution and use in source and binary"
# Phrases that all stand in a licence's text. The first match counts.
_TEXTS = {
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
_GNU = re.compile(r"(?i)GNU (AFFERO |LESSER )?GENERAL PUBLIC LICENSE,? Version (\d(?:\.1)?)")
_COMMONS = re.compile(r"(?i)CC[ -](BY(?:[ -](?:NC|SA|ND))*)[ -](\d\.0)")
_TITLE_LENGTH = 1000
# How classifiers and people name a licence.
_NAMES = {
    "Apache-2.0": r"Apache",
    "MIT": r"\bMIT\b",
    "BSL-1.0": r"Boost",
    "BSD-3-Clause": r"BSD\W*3|3\W*Clause\W*BSD|New BSD",
    "BSD-2-Clause": r"BSD\W*2|2\W*Clause\W*BSD",
    "MPL-2.0": r"(MPL|Mozilla).*2",
    **{
        f"{kind}GPL-{version}-{ending}": rf"\b{kind}GPL\W?v?{version[0]}{pattern}"
        for kind, version in (("A", "3.0"), ("L", "3.0"), ("L", "2.1"), ("", "3.0"), ("", "2.0"))
        for ending, pattern in (("or-later", r".*(\+|later)"), ("only", ""))
    },
}


def files(root: Path, listed: Sequence[str]) -> list[str]:
    found = sorted(
        path.name for path in root.iterdir() if path.is_file() and _FILE.match(path.name)
    )
    nested = sorted(
        str(p.relative_to(root)) for p in root.glob("*/*") if _FILE.match(p.name) and p.is_file()
    )
    return found or [name for name in listed if (root / name).is_file()] or nested[:1]


def _of_text(text: str, named: str | None) -> str | None:
    text = " ".join(text.split())
    if gnu := _GNU.search(text[:_TITLE_LENGTH]):
        name = f"{(gnu[1] or '')[:1].upper()}GPL-{float(gnu[2])}"
        return named if named and named.startswith(name) else f"{name}-only"
    if commons := _COMMONS.search(text[:_TITLE_LENGTH]):
        return f"CC-{commons[1].upper().replace(' ', '-')}-{commons[2]}"
    return next((name for name, marks in _TEXTS.items() if all(m in text for m in marks)), None)


def of(root: Path, found: list[str], declared: Any, classifiers: Sequence[str]) -> str | None:
    """From the project's own expression, or else its licence file, or else its words for it."""
    declared = str(declared.get("text", "") if isinstance(declared, dict) else declared or "")
    with contextlib.suppress(licenses.InvalidLicenseExpression):
        return str(licenses.canonicalize_license_expression(declared))
    words = [declared[:100], *(line for line in classifiers if line.startswith("License"))]
    matches = (
        name for text in words for name, p in _NAMES.items() if re.search(p, text, re.IGNORECASE)
    )
    named = next(matches, None)
    if found:  # a text that is not known may be the project's own terms, whatever it calls them
        return _of_text(read(root / found[0]), named) or (named if declared else None)
    return _of_text(declared, named) or named
