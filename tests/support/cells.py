"""Random programs for the cell kernel, and a plain NumPy interpreter of them."""

import math

import numpy as np

from cyops._cells import run
from cyops._cells.program import Builder
from cyops._lod import padded_layout

FUNCTIONS = {
    "detach": lambda a: a,
    "multiply_add": lambda a, b, c: a * b + c,
    "floor": np.maximum,
    "above": np.maximum,
    "ceiling": np.minimum,
    "below": np.minimum,
    "at_most": np.less_equal,
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "softplus": lambda a: np.logaddexp(0, a),
    "normal_cdf": np.vectorize(lambda a: math.erfc(-a / math.sqrt(2)) / 2),
    "sum": lambda a: a.sum(keepdims=True),
    "largest": lambda a: a.max(keepdims=True),
    "cat": lambda *parts: np.concatenate(parts),
    "spread": lambda a: a,
}


def function(operation):
    return FUNCTIONS.get(operation) or getattr(np, operation)


def _one_step(job, state, time, sequence):
    values = []
    for operation, width, operands, detail in job.program.nodes:
        parts = [values[operand] for operand in operands]
        if operation == "state":
            value = state[detail]
        elif operation in ("input", "row", "shared"):
            value = job.arrays[detail][
                {"input": (time, sequence), "row": sequence}.get(operation, ...)
            ]
        elif operation in ("number", "literal"):
            value = job.numbers[detail] if operation == "number" else detail
        elif operation == "slice":
            value = parts[0][detail : detail + width]
        elif operation == "product":
            matrix = job.arrays[detail[0]]
            value = parts[0] @ (matrix if detail[1] else matrix.T) + sum(parts[1:])
        else:
            value = function(operation)(*parts)
        values.append(np.broadcast_to(value, width).astype(float))
    return values


def plain_forward(job):
    """What `run.forward` gives, in float64, one sequence and one step at a time."""
    program, lengths = job.program, job.layout.lengths
    states = [job.arrays[number].astype(float) for number in range(len(program.carried))]
    outputs = [np.zeros((job.steps, len(lengths), program.nodes[n][1])) for n in program.outputs]
    for sequence, length in enumerate(lengths):
        for time in range(length)[:: -1 if job.reverse else 1]:
            values = _one_step(job, [state[sequence] for state in states], time, sequence)
            for state, (_, following) in zip(states, program.carried, strict=True):
                state[sequence] = values[following]
            for output, node in zip(outputs, program.outputs, strict=True):
                output[time, sequence] = values[node]
    return [*states, *outputs]


def random_job(seed, lengths, dtype=np.float64, widths=(1, 3, 16, 17, 32), size=25):
    """Its values stay moderate. The padding of its inputs is NaN."""
    rng, builder, arrays = np.random.default_rng(seed), Builder(), []
    steps, batch = max(lengths) + 1, len(lengths)

    def pick(items):
        return items[rng.integers(len(items))]

    def leaf(kind, width):
        lead = {"input": (steps, batch), "shared": ()}.get(kind, (batch,))
        arrays.append(rng.normal(size=(*lead, width)).astype(dtype))
        if kind == "input":
            arrays[-1][np.arange(steps)[:, None] >= lengths] = np.nan
        return builder.add(kind, width, (), len(arrays) - 1)

    def product(x, outputs, addend=None):
        is_transposed = bool(rng.integers(2))
        shape = (x.width, outputs) if is_transposed else (outputs, x.width)
        twins = [n for n in matrices if arrays[n].shape == shape]
        if not twins:
            matrices.append(len(arrays))
            arrays.append((rng.normal(size=shape) / np.sqrt(x.width)).astype(dtype))
        return x.times(pick(twins or matrices[-1:]), outputs, is_transposed, addend)

    def mate(width, *others):
        fitting = [value for value in values if value.width == width]
        constants = [
            lambda: leaf("row", pick([1, width])),
            lambda: leaf("shared", pick([1, width])),
        ]
        choices = [*others, *constants, lambda: builder.add("number", 1, (), int(rng.integers(2)))]
        return pick(fitting) if fitting and rng.random() < 0.7 else pick(choices)()

    def some_columns(x):
        width = pick([width for width in (*widths, x.width) if width <= x.width])
        start = int(rng.integers(x.width - width + 1))
        return x.columns(start, start + width)

    states, matrices = [leaf("state", pick(widths)) for _ in range(rng.integers(4))], []
    values = [*states, *[leaf("input", pick(widths)) for _ in range(rng.integers(1, 3))]]
    makers = [
        lambda x: x.apply(pick(["tanh", "sigmoid", "softplus", "normal_cdf", "abs"])),
        lambda x: x.apply(pick(["add", "subtract", "maximum", "minimum"]), mate(x.width)),
        lambda x: x.apply("tanh").apply("multiply_add", mate(x.width), mate(x.width)),
        lambda x: x.apply("tanh") * mate(x.width),
        lambda x: mate(x.width) / (x * x + 1).apply(pick(["sqrt", "log1p"])),
        lambda x: (x.apply("tanh").apply("exp") + 1).apply("power", x.apply("tanh")).apply("log"),
        lambda x: x.apply("less", 0.1).apply("where", x, mate(x.width)),
        lambda x: x.apply("above", -0.7).apply("ceiling", mate(x.width)),
        lambda x: product(x, pick(widths)),
        lambda x: product(x, width := pick(widths), mate(width)),
        lambda x: builder.cat([x, pick(values), mate(pick(widths))][: rng.integers(2, 4)]),
        lambda x: x.fold("sum") / x.width,
        some_columns,
        some_columns,
    ]
    for _ in range(size):
        value = pick(makers)(pick(values[-4:] if rng.random() < 0.6 else values))
        values.append(value if value.width < 100 else some_columns(value))

    def following(state):
        if rng.random() < 0.3:
            return mate(state.width).spread(state.width)
        return product(pick(values[-6:]), state.width).apply("tanh")

    carried = [(state, following(state)) for state in states]
    outputs = [pick(values[-3:]), pick(values)][: rng.integers(not states, 3)]
    layout, flags = (
        padded_layout(steps, batch, lengths, False),
        rng.integers(2, size=2).astype(bool),
    )
    return run.Job(builder.program(carried, outputs), arrays, [0.3, -1.2], layout, steps, *flags)


def both_passes(job, needed=None):
    """The results, and the gradients for an upstream that is those results."""
    needed = frozenset(range(len(job.arrays)) if needed is None else needed)
    results, tape = run.forward(job, needed)
    return results, run.backward(job, needed, tape, results)
