"""Prints each narrower instruction set, with the marker of the tests that it can fail anew.

A set and its integer variant share all other code, so only the wider of them runs all the kernels'
tests.
"""

from cyops._kernels import AVAILABLE_ISAS, INTEGER_VARIANTS

widest, *narrower = reversed(AVAILABLE_ISAS)
tested = {INTEGER_VARIANTS.get(widest, widest)}
for isa in narrower:
    base = INTEGER_VARIANTS.get(isa, isa)
    print(f"{isa}:{'integers' if base in tested else 'kernels'}")
    tested.add(base)
