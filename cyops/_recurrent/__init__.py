"""The kinds of cell, a layer's options, and the stack that runs them."""
