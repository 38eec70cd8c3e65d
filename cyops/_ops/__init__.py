"""Stateless operators, a file for each: check, allocate, call a kernel."""
