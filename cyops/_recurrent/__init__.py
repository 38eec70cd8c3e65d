"""The kinds of cell, a layer's options and weights, and the stack that runs them."""
