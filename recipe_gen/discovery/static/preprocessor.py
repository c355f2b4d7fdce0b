"""Just enough of C's preprocessor to tell which code is compiled for certain."""

import re

from recipe_gen.discovery.results import Extension

STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INCLUDE_GUARD = re.compile(r"\A\s*#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b")
_CONDITIONAL = re.compile(r"\s*#\s*(if|el|endif)")
_IF_DEFINED = re.compile(r"\s*#\s*(?:ifdef\s+|if\s+defined\W+)(\w+)\W*")


def defined_macros(extension: Extension) -> frozenset[str]:
    defines = [flag.removeprefix("-D") for flag in extension.flags if flag.startswith("-D")]
    return frozenset(define.partition("=")[0] for define in defines)


def certain_code(text: str, macros: frozenset[str]) -> str:
    """Drops the comments, and every conditional block but an #ifdef of one of these macros."""
    text = STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text).replace("\\\n", " ")
    text = _INCLUDE_GUARD.sub("", text)
    kept = []
    open_blocks: list[bool] = []  # whether each is certain
    for line in text.splitlines():
        directive = _CONDITIONAL.match(line)
        if not directive:
            if all(open_blocks):
                kept.append(line)
        elif directive[1] == "if":
            tested = _IF_DEFINED.fullmatch(line)
            open_blocks.append(bool(tested and tested[1] in macros))
        elif directive[1] == "el" and open_blocks:
            open_blocks[-1] = False
        elif open_blocks:
            open_blocks.pop()
    return "\n".join(kept)
