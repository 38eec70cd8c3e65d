"""Ctrl-C at a chosen line."""

import gc
import itertools
import sys


def traced(call, trace):
    """The collector is paused, as its callbacks would be traced too, and swallow an interrupt."""
    before = sys.gettrace()
    gc.disable()
    sys.settrace(trace)
    try:
        return call()
    finally:
        sys.settrace(before)
        gc.enable()


def interrupted(call, line, file):
    """The result of `call`, or None if it reached its `line`th line in the source `file`."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.endswith(file) else None

    try:
        return traced(call, trace)
    except KeyboardInterrupt:
        return None
