"""A call of `RowConvStream` that fails can be made again."""

import numpy as np
import pytest
from support import assert_same_bits
from support.interrupts import interrupted

import cyops


def test_an_interrupt_at_any_line_loses_and_repeats_no_row(rng):
    x, weight = rng.normal(size=(9, 2)), rng.normal(size=(3, 2))
    stream, parts = cyops.RowConvStream(weight), []
    for call in (lambda: stream.push(x[:4]), lambda: stream.push(x[4:]), stream.flush):
        with pytest.raises(ValueError, match="x must have shape"):
            stream.push(np.ones((2, 3)))
        line = 0
        while (y := interrupted(call, line, "_row_conv_stream.py")) is None:
            line += 1
        assert line > 3
        parts.append(y)
    assert_same_bits(np.concatenate(parts), cyops.row_conv(x, None, weight))
