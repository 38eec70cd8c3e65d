"""The public layers, and loading them from files."""
