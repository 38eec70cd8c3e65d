"""A stack that packs its weights as it goes has the bits of one that packed them beforehand."""

import numpy as np
import pytest
from support import assert_same_bits, leaves, threads
from support.models import every_model, model, random_input

from cyops._lod import layout_of
from cyops._recurrent.stack import Stack

pytestmark = pytest.mark.kernels


@every_model
@pytest.mark.parametrize(
    ("inputs", "units", "batch", "dtype"),
    [
        (1, 1, 1, "f"),
        (1030, 35, 1, "f"),
        (515, 130, 11, "f"),
        (7, 64, 1, "f"),
        (515, 19, 2, "d"),
        (1024, 150, 2, "f"),  # rows that crowd the cache, and tiles of two spacings
        (2048, 70, 3, "d"),
        (37, 230, 3, "f"),
    ],
)
def test_both_passes(rng, name, inputs, units, batch, dtype):
    lengths = [3 if units < 100 else 1] + [1] * (batch - 1)
    layer = model(name, inputs, units, np.dtype(dtype))
    x, state = random_input(rng, layer, lengths)
    layout = layout_of(x.shape, lengths)

    def both_passes(unpacked):
        stack = Stack(layer._spec.formulas(), layer._stack.weights, unpacked=unpacked)
        h, c = [*(part.copy() for part in leaves(state)), None][:2]
        y, tape = stack.forward_with_tape(x, layout, h, c)
        final = [part.copy() for part in leaves([h, c])]
        return y, final, stack.backward(x, layout, tape, y, h, c), h, c

    with threads(2):
        assert_same_bits(both_passes(True), both_passes(False))
