"""The switch for a whole process, for the length of a block."""

from contextlib import contextmanager

import cyops


@contextmanager
def enabled(precision=None):
    """Yields the block's profile."""
    cyops.enable(precision)
    try:
        with cyops.profile() as report:
            yield report
    finally:
        cyops.disable()


def places(report):
    """The precisions that ran on cyops, and the reasons of what did not."""
    return {row.note for row in report.rows}


def on_cyops(function, *arguments, precision=None, **keywords):
    """The results of a call under the switch, all of whose recurrences must run on cyops."""
    with enabled(precision) as report:
        results = function(*arguments, **keywords)
    assert report.rows and all(row.on_cyops for row in report.rows), report
    return results
