"""What a package's Python code shows about how its libraries get loaded."""

import re
from typing import IO

FILES = re.compile(r"(?!info/).*\.py")  # info/ holds a conda package's recipe and tests
_MAX_SIZE = 2**20  # bytes that are read of each file
_LOADERS = (b"CDLL", b"LoadLibrary", b"load_library", b"load_nvidia_dynamic_lib", b"setdlopenflags")


def loads_libraries(source: IO[bytes]) -> bool:
    text = source.read(_MAX_SIZE)
    return any(loader in text for loader in _LOADERS)
