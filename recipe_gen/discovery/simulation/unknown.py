"""What a stand-in gives when it does not know."""

import re
from typing import Any

from . import place, record, world


def guess(question: str) -> bool:
    """The experiments find out whether the answer matters."""
    record("questions", f"{place()} {question}")
    return bool(world["guess"])


class Unknown:
    """Can be called, subclassed or used as a path. To decide anything by it is recorded."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_name":
            raise AttributeError(name)
        if name.endswith(("Error", "Exception", "NotFound", "Warning")):
            return type(name, (Exception,), {})
        return Unknown(f"{self._name}.{name}")

    def __call__(self, *_: Any, **__: Any) -> Any:
        if re.search(r"(get_include|_dir|_path)$", self._name):  # of a package's own files
            return f"{world['home']}/include"
        return Unknown(f"{self._name}()")

    def __getitem__(self, _: Any) -> Any:
        return self

    def __setitem__(self, *_: Any) -> None:
        pass

    def __mro_entries__(self, _: Any) -> tuple[type, ...]:
        return ()

    def __iter__(self) -> Any:
        guess(self._name)
        return iter(())

    def __str__(self) -> str:
        return "/unknown"

    def __add__(self, other: Any) -> Any:
        return other

    def __bool__(self, *_: Any) -> bool:
        return guess(self._name)

    def __ne__(self, _: Any) -> bool:
        return not self

    def __int__(self) -> int:
        return 999_999 * bool(self)

    __fspath__, __radd__, __index__ = __str__, __add__, __int__
    __hash__ = object.__hash__
    __lt__ = __le__ = __ne__
    __gt__ = __ge__ = __eq__ = __contains__ = __bool__
