"""Runs a Mamba block on live streams, with NumPy alone.

    python examples/mamba_streams.py                # random weights
    python examples/mamba_streams.py weights.npz backbone.layers.0.mixer.

The file holds a state dict of mamba_ssm's or transformers', as `numpy.savez(path, **state_dict)`
writes it, and the prefix chooses a block. Each stream brings any number of rows at each tick. Its
output has the same bits however those are cut and batched.
"""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cyops

Array = NDArray[Any]


class Stream:
    """What a block remembers of one sequence."""

    def __init__(self, block: "Block") -> None:
        self.convolution = cyops.RowConvStream(block.taps, past=len(block.taps) - 1)
        self.state = np.zeros_like(block.A)


class Block:
    def __init__(self, state_dict: Mapping[str, Any], prefix: str = "") -> None:
        weights = {
            name.removeprefix(prefix): np.asarray(state_dict[name], np.float32)
            for name in state_dict
            if name.startswith(prefix)
        }
        if "A_log" not in weights:
            blocks = [name.removesuffix("A_log") for name in state_dict if name.endswith("A_log")]
            raise ValueError(f"no block has the prefix {prefix!r}; there are {blocks}")
        self.in_proj, self.x_proj, self.dt_proj, self.out_proj = (
            cyops.Linear.from_torch(weights, prefix=f"{name}_proj.")
            for name in ("in", "x", "dt", "out")
        )
        self.taps, self.conv_bias = weights["conv1d.weight"][:, 0].T, weights.get("conv1d.bias", 0)
        self.features = weights["in_proj.weight"].shape[1]
        self.A, self.D = -np.exp(weights["A_log"]), weights["D"]

    def push(self, streams: list[Stream], chunks: list[Array]) -> list[Array]:
        """The outputs for a chunk, (rows, features), of each stream."""
        rows, lod = cyops.pack(chunks)
        x, z = np.split(self.in_proj(rows), 2, axis=1)
        parts = zip(streams, cyops.unpack(x, lod), strict=True)
        u = np.concatenate([stream.convolution.push(part) for stream, part in parts])
        u += self.conv_bias
        u *= 0.5 + 0.5 * np.tanh(0.5 * u)  # SiLU
        orders = self.A.shape[1]
        sizes, B, C = np.split(self.x_proj(u), [-2 * orders, -orders], axis=1)
        y, states = cyops.selective_scan(
            u, lod, self.dt_proj(sizes), self.A, B, C, D=self.D, z=z, delta_softplus=True,
            state=np.stack([stream.state for stream in streams]),
        )  # fmt: skip
        for stream, state in zip(streams, states, strict=True):
            stream.state = state
        return cyops.unpack(self.out_proj(y), lod)


def random_weights(rng: np.random.Generator, features: int = 64) -> dict[str, Array]:
    inner, orders, rank = 2 * features, 16, 4
    shapes = {
        "in_proj.weight": (2 * inner, features),
        "conv1d.weight": (inner, 1, 4),
        "x_proj.weight": (rank + 2 * orders, inner),
        "dt_proj.weight": (inner, rank),
        "dt_proj.bias": (inner,),
        "A_log": (inner, orders),
        "D": (inner,),
        "out_proj.weight": (features, inner),
    }
    return {name: rng.normal(0, shape[-1] ** -0.5, shape) for name, shape in shapes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("weights", nargs="?", help="an .npz file")
    parser.add_argument("prefix", nargs="?", default="")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    try:
        weights = np.load(options.weights) if options.weights else random_weights(rng)
        block = Block(weights, options.prefix)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    streams, inputs, outputs = [Stream(block) for _ in range(3)], [], []
    for tick in range(5):
        counts = rng.integers(0, 9, len(streams))
        inputs.append([rng.normal(size=(count, block.features)) for count in counts])
        outputs.append(block.push(streams, inputs[-1]))
        print(f"tick {tick}: the streams bring {counts.tolist()} rows")
    for n in range(len(streams)):
        (whole,) = block.push([Stream(block)], [np.concatenate([tick[n] for tick in inputs])])
        same = np.array_equal(np.concatenate([tick[n] for tick in outputs]), whole)
        print(f"stream {n}: output {whole.shape}, the same bits as in one call: {same}")


if __name__ == "__main__":
    main()
