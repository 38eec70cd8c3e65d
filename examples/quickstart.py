"""A ragged batch in; an LSTM's output and gradients out."""

import numpy as np

import cyops

rng = np.random.default_rng(0)
x, lod = cyops.pack([rng.normal(size=(length, 40)) for length in (120, 35, 80)])
layer = cyops.LSTM(40, 128, bidirectional=True, rng=0)

y, (h, c), backward = layer.vjp(x, lod)
gradients = backward(y / len(y))  # of half the mean squared length of the output rows

cyops.show_config()
print(f"\n{layer} on {lod}")
print(f"output {y.shape}, final state {h.shape}")
for name, gradient in {"x": gradients.x, **gradients.weights}.items():
    print(f"gradient of {name:21} {gradient.shape!s:11} norm {np.linalg.norm(gradient):.4f}")
