"""The division of a layer's work among threads, which is a pure function."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cyops._kernels import FLOAT32


def division(threads, directions=1, sequences=1, blocks=32, rows_per_step=None, step_work=30_000):
    work = {
        "directions": directions,
        "sequences": sequences,
        "blocks": blocks,
        "rows_per_step": rows_per_step or sequences,
        "step_work": step_work,
        "step_bytes": 32 * step_work,
    }
    return [FLOAT32.assign(work, thread, threads) for thread in range(threads)]


@settings(max_examples=400)
@given(
    threads=st.integers(1, 70),
    directions=st.integers(1, 2),
    sequences=st.integers(1, 300),
    blocks=st.integers(1, 200),
    fullness=st.floats(0, 1),
    step_work=st.integers(17, 10**6),
)
def test_every_part_has_exactly_one_thread(
    threads, directions, sequences, blocks, fullness, step_work
):
    parts = division(
        threads, directions, sequences, blocks, max(1, fullness * sequences), step_work
    )
    ((groups, members),) = {(part["groups"], part["members"]) for part in parts}
    assert groups <= sequences and members <= blocks
    taken = [
        (direction, part["group"], part["member"])
        for part in parts
        for direction in range(*part["directions"].values())
    ]
    # In this order, since a member finds its group's workspace by counting back.
    assert taken == list(product(range(directions), range(groups), range(members)))


@pytest.mark.parametrize(
    ("work", "groups", "members"),
    [
        ({}, 1, 4),  # one wide sequence can share only its units
        ({"step_work": 500}, 1, 1),  # a narrow one would spend its time at barriers
        ({"sequences": 128}, 4, 1),
        ({"sequences": 128, "directions": 2}, 2, 1),
        ({"sequences": 32}, 2, 2),
    ],
)
def test_the_choice_for_four_threads(work, groups, members):
    part = division(4, **work)[0]
    assert (part["groups"], part["members"]) == (groups, members)
