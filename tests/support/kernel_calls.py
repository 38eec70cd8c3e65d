"""Which of the kernels' entries a piece of code reaches."""

import inspect
from contextlib import contextmanager

import pytest

from cyops._kernels import FLOAT32, KERNELS, kernels_for

ENTRIES = {
    name for name, value in vars(FLOAT32).items() if inspect.isroutine(value) and name[0] != "_"
}


@contextmanager
def kernel_calls():
    """Gives a list, which gets each call's name and its keywords."""
    calls = []

    def spy(name, entry):
        return lambda *args, **kwargs: calls.append((name, kwargs)) or entry(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for module in {*KERNELS.values(), *[kernels_for(dtype, 1) for dtype in KERNELS]}:
            for name in ENTRIES:
                patch.setattr(module, name, spy(name, getattr(module, name)))
        yield calls


def kernels_reached(function, *arguments, **keywords):
    """The names of those that compute on threads."""
    with kernel_calls() as calls:
        function(*arguments, **keywords)
    return {name for name, given in calls if "threads" in given or name == "run_dense"}
