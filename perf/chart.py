"""Each row's ratio to the fastest peer, as bars that start at parity."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullLocator

from perf.results import Run, Standing, tables

COLUMNS = 3
TITLE_HEIGHT = 2  # in rows of bars


def panel(axes: Axes, title: str, standings: list[Standing], thread_counts: list[int]) -> None:
    names = list(dict.fromkeys(standing.row.label for standing in standings))
    height = 0.86 / len(thread_counts)
    for index, threads in enumerate(thread_counts):
        ratios = {
            s.row.label: r for s in standings if s.ours.threads == threads and (r := s.ratio())
        }
        bars = axes.barh(
            [names.index(name) - 0.43 + (index + 0.5) * height for name in ratios],
            [ratio - 1 for ratio in ratios.values()],
            height,
            left=1,
            color=f"C{index}",
            label=f"{threads} thread{'s' * (threads > 1)}",
        )
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=2, fontsize=7)
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def draw(run: Run, path: Path) -> None:
    groups = {
        title: rated
        for title, standings in tables(run.rows).items()
        if (rated := [standing for standing in standings if standing.ratio()])
    }
    if not groups:
        raise SystemExit("nothing to draw: no row has both cyops and a peer")
    ratios = [ratio for group in groups.values() for s in group if (ratio := s.ratio())]
    thread_counts = sorted({s.ours.threads for group in groups.values() for s in group})
    sizes = {title: len({s.row.name for s in group}) for title, group in groups.items()}

    columns: list[dict[str, int]] = [{} for _ in range(min(COLUMNS, len(groups)))]

    def length(column: dict[str, int]) -> int:
        return sum(column.values()) + TITLE_HEIGHT * len(column)

    for title, size in sorted(sizes.items(), key=lambda item: -item[1]):
        min(columns, key=length)[title] = size
    inches = (max(7, 4.4 * len(columns)), 1 + 0.28 * max(map(length, columns)))
    figure = Figure(inches, layout="constrained")
    grid = figure.add_gridspec(1, len(columns))
    for place, column in enumerate(columns):
        cells = grid[place].subgridspec(len(column), 1, height_ratios=list(column.values()))
        for index, title in enumerate(column):
            axes = figure.add_subplot(cells[index])
            panel(axes, title, groups[title], thread_counts)
            axes.set_xscale("log")
            axes.set_xlim(min(0.9, min(ratios) / 1.6), max(2, max(ratios) * 1.6))
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.xaxis.set_minor_locator(NullLocator())
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(f"Fastest peer's time over cyops's (above 1, cyops is faster)\n{run.cpu}")
    figure.savefig(path, dpi=110)
