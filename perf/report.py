"""A run as Markdown."""

from statistics import geometric_mean, median

from perf.race import Row
from perf.results import Run, Standing, tables


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 9.995e-4 else (1e3, "ms")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def figure(value: float | None, style: str = ".2f") -> str:
    return "" if value is None else format(value, style)


def markdown(lines: list[dict[str, str]]) -> str:
    """Align a table, leaving out its empty columns."""
    widths = {
        title: max(len(title), *(len(line[title]) for line in lines))
        for title in lines[0]
        if any(line[title] for line in lines)
    }
    head = [{title: title for title in widths}, {title: "-" * n for title, n in widths.items()}]
    return "\n".join(
        "| " + " | ".join(line[title].ljust(width) for title, width in widths.items()) + " |"
        for line in head + lines
    )


def standing_line(standing: Standing) -> dict[str, str]:
    peer = standing.fastest("peer")
    return {
        "case": standing.row.label,
        "threads": str(standing.ours.threads),
        "cyops": duration(standing.ours.seconds),
        "fastest peer": peer.name if peer else "",
        "its time": duration(peer.seconds) if peer else "",
        "ratio": figure(standing.ratio()),
        "error": figure(standing.ours.error, ".1e"),
        "its error": figure(peer.error, ".1e") if peer else "",
        "to NumPy": figure(standing.ratio("baseline")),
        "of FMA peak": figure(standing.share_of_peak(), ".0%"),
        "to 1 thread": figure(standing.thread_gain()),
    }


def summary_line(title: str, standings: list[Standing], threads: int) -> dict[str, str]:
    line = {"group": title, "threads": str(threads)}
    for prefix, neighbour in [("", False), ("odd sizes: ", True)]:
        ratios = {
            standing.row.name: ratio
            for standing in standings
            if (standing.ours.threads, standing.row.neighbour) == (threads, neighbour)
            and (ratio := standing.ratio())
        }
        worst = min(ratios, key=ratios.__getitem__, default=None)
        line[f"{prefix}geometric mean"] = figure(geometric_mean(ratios.values())) if worst else ""
        line[f"{prefix}worst"] = f"{ratios[worst]:.2f} ({worst})" if worst else ""
    return line


def lane_lines(row: Row) -> list[dict[str, str]]:
    return [
        {
            "case": f"{row.group} {row.name}",
            "threads": str(lane.threads),
            "contender": lane.name,
            "median": duration(lane.seconds),
            "range": f"{duration(min(lane.samples))} to {duration(max(lane.samples))}",
            "error": figure(lane.error, ".1e"),
            "slices": str(len(lane.samples)),
        }
        for lane in sorted(row.lanes, key=lambda lane: (lane.threads, lane.seconds))
        if lane.role != "peak"
    ]


def report(run: Run, *, details: bool = False) -> str:
    groups = tables(run.rows)
    everything = [standing for standings in groups.values() for standing in standings]
    thread_counts = sorted({standing.ours.threads for standing in everything})
    header = [f"- CPU: {run.cpu}", f"- Versions: {', '.join(run.versions)}"]
    for threads in thread_counts:
        if peaks := [p for s in everything if s.ours.threads == threads and (p := s.peak())]:
            header.append(f"- FMA peak (threads: {threads}): {median(peaks) / 1e9:.0f} GFLOP/s")
    header.append("- A ratio is the other's time over ours: above 1, cyops is faster.")

    sections = {title: [*map(standing_line, standings)] for title, standings in groups.items()}
    if any(standing.ratio() for standing in everything):
        sections["Summary"] = [
            summary_line(*item, n) for item in groups.items() for n in thread_counts
        ]
    if details or not groups:
        sections["Every contender"] = [line for row in run.rows for line in lane_lines(row)]
    sections["Failed, and so not timed"] = [
        {"case": f"{row.group} {row.name}", "failure": failure}
        for row in run.rows
        for failure in row.failures
    ]
    body = [f"### {title}\n\n{markdown(lines)}" for title, lines in sections.items() if lines]
    return "\n\n".join(["\n".join(header), *body])
