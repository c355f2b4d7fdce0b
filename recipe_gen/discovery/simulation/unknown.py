"""What a stand-in returns when it does not know the real value."""

from collections.abc import Iterator
from typing import Any

from . import state

_LARGE_VERSION = 999_999


def default_answer(question: str) -> bool:
    """Records the question, so that another run can show whether the answer matters."""
    state.add_once(state.report.questions, f"{state.current_location()} {question}")
    return state.request.default_answer


class Unknown:
    """Can be called, subclassed or used as a path. A decision that depends on it is recorded."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_name":
            raise AttributeError(name)
        if name.endswith(("Error", "Exception", "NotFound", "Warning")):
            return type(name, (Exception,), {})
        return Unknown(f"{self._name}.{name}")

    def __call__(self, *_: Any, **__: Any) -> Any:
        if self._name.endswith(("get_include", "_dir", "_path")):  # where a package's files are
            return f"{state.request.toolkit_folder}/include"
        return Unknown(f"{self._name}()")

    def __getitem__(self, _: Any) -> "Unknown":
        return self

    def __setitem__(self, *_: Any) -> None:
        pass

    def __mro_entries__(self, _: Any) -> tuple[type, ...]:
        return ()

    def __iter__(self) -> Iterator[Any]:
        default_answer(self._name)
        return iter(())

    def __str__(self) -> str:
        return "/unknown"

    def __add__(self, other: Any) -> Any:
        return other

    def __bool__(self, *_: Any) -> bool:
        return default_answer(self._name)

    def __ne__(self, _: Any) -> bool:
        return not self

    def __int__(self) -> int:
        return _LARGE_VERSION if self else 0

    __fspath__ = __str__
    __radd__ = __add__
    __index__ = __int__
    __hash__ = object.__hash__
    # An answer of True means present, equal and new enough.
    __gt__ = __ge__ = __eq__ = __contains__ = __bool__
    __lt__ = __le__ = __ne__
