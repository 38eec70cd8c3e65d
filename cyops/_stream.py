"""The one contract of all streams, for failure, threads and copying."""

from collections.abc import Callable
from threading import RLock, get_ident
from typing import Any, ClassVar, TypeVar

Result = TypeVar("Result")


class Stream:
    """One sequence that arrives in pieces.

    A call that fails leaves the stream as it was, threads that share a stream take turns, and a
    copy goes on independently. All three hold because a call replaces the progress so far, and
    never changes it.
    """

    __slots__ = ("_callers", "_lock", "_progress")
    _constants: ClassVar[tuple[str, ...]]  # the subclass's own slots

    def __init__(self, progress: Any) -> None:
        self._progress = progress
        self._lock = RLock()
        self._callers: set[int] = set()  # the threads that are in a call

    def _advance(self, step: Callable[..., tuple[Result, Any]], *arguments: Any) -> Result:
        """`step(progress, *arguments)` gives the result and the new progress."""
        caller = get_ident()
        if caller in self._callers:
            raise RuntimeError(
                "a stream cannot be called during its own call, as from a signal handler"
            )
        before = after = object()
        try:
            self._callers.add(caller)
            with self._lock:
                before = self._progress
                result, after = step(before, *arguments)
                self._progress = after
            self._callers.remove(caller)
            return result
        except BaseException:  # Ctrl-C can come after the step, and the result is then lost
            if self._progress is after:
                self._progress = before
            self._callers.discard(caller)
            raise

    def __getstate__(self) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """A subclass's attributes, and the slots. That is Python's form for a class with slots."""
        slots = {name: getattr(self, name) for name in ("_progress", *self._constants)}
        return getattr(self, "__dict__", None), slots

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        Stream.__init__(self, None)
        for name, value in ((state[0] or {}) | state[1]).items():
            # Earlier releases pickled a RowConvStream's progress under another name.
            setattr(self, "_progress" if name == "_waiting" else name, value)
