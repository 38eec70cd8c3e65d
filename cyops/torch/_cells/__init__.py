"""`scan`: a step of PyTorch code, traced into a program for the kernels, or else run as a loop."""
