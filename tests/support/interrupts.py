"""Ctrl-C at a chosen line."""

import itertools
import sys


def interrupted(call, line, file):
    """The result of `call`, or None if it reached its `line`th line in the source `file`."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.endswith(file) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        return call()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(before)
