"""Where a program's recurrences ran, and for how long."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

NOT_ENABLED = "cyops is not enabled"


class Row(NamedTuple):
    """All the calls of one kind and size of recurrence that ran in one way."""

    recurrence: str
    calls: int
    seconds: float | None  # None if they cannot be timed
    on_cyops: bool
    note: str  # the precision on cyops, and otherwise the reason


@dataclass(slots=True)
class _Total:
    calls: int = 0
    seconds: float | None = 0.0


class Report:
    """What `cyops.profile` has seen. Printing it gives a table."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, bool, str], _Total] = defaultdict(_Total)
        self._start = perf_counter()
        self._stop: float | None = None

    @property
    def seconds(self) -> float:
        """The time of the whole block, or of as much of it as has run."""
        return (self._stop or perf_counter()) - self._start

    @property
    def rows(self) -> list[Row]:
        """The rows of the table, with the slowest first."""
        rows = [
            Row(recurrence, total.calls, total.seconds, on_cyops, note)
            for (recurrence, on_cyops, note), total in self._totals.copy().items()
        ]
        return sorted(rows, key=lambda row: -(row.seconds or 0))

    def __repr__(self) -> str:
        rows, seconds = self.rows, self.seconds
        if not rows:
            return f"cyops saw no recurrent layer that it knows run in {seconds:.2f} s."
        lines = [("Recurrence", "Calls", "Seconds", "Share", "Runs on")]
        for row in rows:
            times = ("-", "-")
            if row.seconds is not None:
                times = (f"{row.seconds:.3f}", f"{row.seconds / seconds:.0%}")
            place = f"cyops, {row.note}" if row.on_cyops else f"stock: {row.note}"
            lines.append((row.recurrence, f"{row.calls:,}", *times, place))
        text = f"cyops profile of {seconds:.2f} s\n{table(lines, '<>>><')}"
        if not all(row.on_cyops for row in rows):
            text += "\nThe seconds of a stock row are those of its forward pass alone."
        return text


open_reports: list[Report] = []


def record(recurrence: str, on_cyops: bool, note: str, start: float | None, calls: int = 1) -> None:
    """Adds work that began at `start`, by `perf_counter`, to each open report."""
    seconds = None if start is None else perf_counter() - start
    for report in open_reports:
        total = report._totals[recurrence, on_cyops, note]
        total.calls += calls
        total.seconds = None if seconds is None else (total.seconds or 0) + seconds


def table(lines: Sequence[Sequence[str]], alignments: str) -> str:
    """Text in columns. `alignments` has a "<" or a ">" for each."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    row = "  ".join(f"{{:{side}{width}}}" for side, width in zip(alignments, widths, strict=True))
    return "\n".join(row.format(*line).rstrip() for line in lines)
