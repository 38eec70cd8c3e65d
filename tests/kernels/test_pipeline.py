"""Layers that run at the same time, each behind the one below it."""

import numpy as np
import pytest
from support import assert_same_bits, leaves, threads
from support.models import CONFIGS, random_input

import cyops
from cyops._kernels import host
from cyops._lod import Layout, layout_of

pytestmark = pytest.mark.kernels
LENGTHS = np.int64([3000, 0, 1711, 2, 2999])


def layouts():
    """Ragged, padded both ways, and PyTorch's packed form, each with the rows of its array."""
    steps, batch = LENGTHS.max(), len(LENGTHS)
    yield layout_of((LENGTHS.sum(), 1), LENGTHS), LENGTHS.sum()
    yield layout_of((steps, batch, 1), LENGTHS), steps * batch
    yield layout_of((batch, steps, 1), LENGTHS, True), steps * batch
    active = (np.arange(steps)[:, None] < LENGTHS).sum(axis=1, dtype=np.int64)
    ranks = np.argsort(np.argsort(-LENGTHS))
    yield Layout(LENGTHS, ranks, 0, False, active.cumsum() - active), LENGTHS.sum()


@pytest.mark.parametrize("name", ["lstm-stacked", "lstm-projected", "gru-before", "rnn"])
@pytest.mark.parametrize("form", range(4))
def test_a_pipeline_has_the_bits_of_one_thread(rng, name, form):
    kind, config = CONFIGS[name]
    layer = kind(4, 4, **config | {"num_layers": 5}, rng=0)  # too narrow to share its units
    layout, rows = list(layouts())[form]
    _, state = random_input(rng, layer, LENGTHS)
    x, stack = rng.normal(size=(rows, 4)).astype(np.float32), layer._stack

    def both_passes():
        states = [[*(part.copy() for part in leaves(state)), None][:2] for _ in range(3)]
        host.largest_team()
        y = stack.forward(x, layout, *states[0])
        team = host.largest_team()
        again, tape = stack.forward_with_tape(x, layout, *states[1])
        return team, [y, again, stack.backward(x, layout, tape, y, *states[2]), states]

    with threads(1):
        _, want = both_passes()
    for count in (2, 3):
        with threads(count):
            team, got = both_passes()
            assert team == cyops.get_num_threads()
        assert_same_bits(got, want)
