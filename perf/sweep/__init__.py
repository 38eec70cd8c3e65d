"""Every public call on random shapes, on each instruction set and beside its plainest peer."""
