"""Race cyops against plain NumPy and whichever peers are installed, and print the ratios."""

import argparse
import platform
import re
import sys
from fnmatch import fnmatch
from pathlib import Path
from time import perf_counter

from perf.cases import CASES, GROUPS, Case
from perf.contenders import CONTENDERS
from perf.race import race, started
from perf.report import report
from perf.results import Run
from perf.worker import ContenderError


def positive(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m perf", description=__doc__)
    add = parser.add_argument
    add("-g", "--groups", nargs="+", choices=GROUPS, default=GROUPS)
    add("-c", "--cases", nargs="+", default=["*"], metavar="NAME", help="names or patterns")
    add("-t", "--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    add("-w", "--with", nargs="+", choices=CONTENDERS, dest="contenders", help="default: all found")
    add("-s", "--seconds", type=positive, default=2, help="of timing per case (default: 2)")
    add("--details", action="store_true", help="also print every contender's time and range")
    add("--json", type=Path, metavar="FILE", help="save every slice's time")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios (.png or .svg)")
    add("--load", type=Path, nargs="+", metavar="FILE", help="report saved runs; time nothing")
    return parser


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.+?)\t+: (.*)", info.read_text() if info.exists() else ""))
    if "model name" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def measure(cases: list[Case], contenders: list[str], threads: list[int], seconds: float) -> Run:
    needed = [name for name in contenders if any(map(CONTENDERS[name].runs, cases))]
    print(f"starting {', '.join(needed)}", file=sys.stderr)
    start = perf_counter()
    with started(needed, threads) as (workers, versions):
        run = Run(cpu_name(), versions, [])
        for number, case in enumerate(cases, 1):
            progress = f"[{number}/{len(cases)}, {perf_counter() - start:.0f} s]"
            print(progress, case.group, case.name, file=sys.stderr)
            run.rows.append(race(case, workers, seconds))
    return run


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    offered = [case for case in CASES if case.group in options.groups]
    for pattern in options.cases:
        if not any(fnmatch(case.name, pattern) for case in offered):
            names = " ".join(dict.fromkeys(case.name for case in offered))
            parser.error(f"no case matches {pattern!r}; there are: {names}")
    if min(options.threads) < 1:
        parser.error(f"thread counts must be at least 1, got {min(options.threads)}")
    if options.load:
        run = Run.load(options.load)
    else:
        cases = [case for case in offered if any(fnmatch(case.name, p) for p in options.cases)]
        contenders = options.contenders or [name for name, c in CONTENDERS.items() if c.installed()]
        run = measure(cases, contenders, sorted(set(options.threads)), options.seconds)
    print(report(run, details=options.details))
    if options.json:
        run.save(options.json)
    if options.chart:
        from perf.chart import draw  # only this needs matplotlib

        draw(run, options.chart)
    return any(row.failures for row in run.rows)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ContenderError as error:
        sys.exit(f"a contender failed; --with chooses others\n{error}")
    except KeyboardInterrupt:
        sys.exit(130)
