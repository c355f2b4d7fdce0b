"""Finds objects that hold a module or a parameter, which has no reference back to them."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances_of(wanted_class: type[T]) -> list[T]:
    # isinstance would read `__class__`, which makes lazy proxies import or warn.
    return [value for value in gc.get_objects() if issubclass(type(value), wanted_class)]
