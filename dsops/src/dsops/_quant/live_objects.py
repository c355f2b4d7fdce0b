"""Finds objects that hold a module or a parameter, which has no reference back to them."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances_of(kind: type[T]) -> list[T]:
    # isinstance would read `__class__`, which makes lazy proxies import or warn.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
