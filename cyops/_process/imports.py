"""Hearing of a module's import as soon as it has run, without importing it."""

import sys
from collections.abc import Callable, Container
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Watcher:
    """An entry for `sys.meta_path`, which calls `on_import` with the name of a watched module."""

    def __init__(self, names: Container[str], on_import: Callable[[str], None]) -> None:
        self.names, self.on_import = names, on_import
        self.running: set[str] = set()

    def has_run(self, name: str) -> bool:
        return sys.modules.get(name) is not None and name not in self.running

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.names or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                loader: Any = spec.loader and _Loader(spec.loader, self)
                spec.loader = loader
                return spec
        return None


class _Loader:
    """Wraps a module's own loader until the module has run, and then tells the watcher."""

    def __init__(self, own: Any, watcher: Watcher) -> None:
        self._own, self._watcher = own, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        spec.loader = module.__loader__ = self._own
        self._watcher.running.add(spec.name)
        try:
            self._own.exec_module(module)
        finally:
            self._watcher.running.discard(spec.name)
        self._watcher.on_import(spec.name)
