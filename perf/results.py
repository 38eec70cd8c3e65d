"""A run's measurements: saving them, and the ratios that the report and the chart show."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from perf.contenders import PEAK_FLOPS_PER_THREAD
from perf.race import Lane, Row


@dataclass
class Run:
    cpu: str
    versions: list[str]
    rows: list[Row]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, paths: list[Path]) -> "Run":
        """Join saved runs of one machine."""
        runs = [json.loads(path.read_text()) for path in paths]
        rows = [
            Row(**row | {"lanes": [Lane(**lane) for lane in row["lanes"]]})
            for run in runs
            for row in run["rows"]
        ]
        versions = {version: None for run in runs for version in run["versions"]}
        return cls(runs[0]["cpu"], list(versions), rows)


@dataclass
class Standing:
    """How one of our lanes did in its row. A figure is None if its contender did not run."""

    row: Row
    ours: Lane

    def fastest(self, role: str) -> Lane | None:
        wanted = (role, self.ours.threads)
        lanes = [lane for lane in self.row.lanes if (lane.role, lane.threads) == wanted]
        return min(lanes, key=lambda lane: lane.relative_to(self.ours), default=None)

    def ratio(self, role: str = "peer") -> float | None:
        other = self.fastest(role)
        return other.relative_to(self.ours) if other else None

    def peak(self) -> float | None:
        """Return the FLOP/s of bare multiply-adds while this row ran."""
        lane = self.fastest("peak")
        return lane.threads * PEAK_FLOPS_PER_THREAD / lane.seconds if lane else None

    def share_of_peak(self) -> float | None:
        ratio = self.ratio("peak")
        return ratio and ratio * self.row.flops / (self.ours.threads * PEAK_FLOPS_PER_THREAD)

    def thread_gain(self) -> float | None:
        """Return the speed-up over one thread."""
        for lane in self.row.lanes:
            if lane.name == self.ours.name and lane.threads == 1 < self.ours.threads:
                return lane.relative_to(self.ours)
        return None


def tables(rows: list[Row]) -> dict[str, list[Standing]]:
    """Sort our lanes into a table for each group and way of calling cyops."""
    found: dict[str, list[Standing]] = {}
    for row in rows:
        for lane in row.lanes:
            if lane.role == "ours":
                title = row.group if lane.name == "cyops" else f"{row.group}: {lane.name}"
                found.setdefault(title, []).append(Standing(row, lane))
    return found
