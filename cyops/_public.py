"""The names under which pickles know what is public, so that no pickle names a file of ours."""

import sys
from collections.abc import Iterable
from typing import Any


def publish(package: str, items: Iterable[Any]) -> None:
    """A function then belongs to the package, and a class such as LSTM to `package._LSTM`.

    That is an alias of the module that defines it, where `inspect` looks for a class's source.
    """
    for item in items:
        if not isinstance(item, type):
            item.__module__ = package
            continue
        alias, line = f"{package}._{item.__name__}", vars(item).get("__firstlineno__")
        sys.modules[alias] = sys.modules[item.__module__]
        item.__module__ = alias
        if line is not None:  # Python 3.13 drops it when the module changes
            item.__firstlineno__ = line  # type: ignore[attr-defined]
