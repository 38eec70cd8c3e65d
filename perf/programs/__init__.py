"""Whole programs on the real libraries, with our line and without."""
