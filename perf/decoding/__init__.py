"""The benchmark of alignment, language models and the beam search."""
