"""The language model and the beam decoder. Their compiled module is imported on first use."""
