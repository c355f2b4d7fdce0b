"""What a package's Python code shows about how its libraries get loaded."""

import re
from typing import IO

FILES = re.compile(r"(?!info/).*\.py")  # info/ holds a conda package's recipe and tests
_MOST = 2**20  # bytes that are read of each
_OPENERS = (b"CDLL", b"LoadLibrary", b"load_library", b"load_nvidia_dynamic_lib", b"setdlopenflags")


def loads_libraries(source: IO[bytes]) -> bool:
    text = source.read(_MOST)
    return any(word in text for word in _OPENERS)
