"""Pickles name only what is public, so private modules may move."""

import pickle
import pickletools
from importlib import import_module

import pytest
from support import SAVED, assert_same_bits, run_python
from support.pickles import stored_pickle

import cyops


@pytest.mark.parametrize("package", ["cyops", "cyops.torch"])
def test_public_objects_pickle_under_public_names(package):
    pytest.importorskip(package.rpartition(".")[2])
    module = import_module(package)
    for name in set(module.__all__) - {"__version__"}:
        (_, _, _), (_, reference, _), *_ = pickletools.genops(
            pickle.dumps(getattr(module, name), 2)
        )
        alias = f"._{name}" * isinstance(getattr(module, name), type)
        assert reference == f"{package}{alias} {name}"


def test_a_new_process_finds_those_names():
    data = pickle.dumps([cyops.GRU(2, 3), cyops.LoD([1]), cyops.LSTM])
    run_python(f"import pickle; assert pickle.loads({data!r})[0].config['hidden_size'] == 3")


@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
def test_the_first_releases_pickles_hold_the_layers_of_its_files(name):
    got, want = stored_pickle(name), cyops.load(SAVED / f"{name}.npz")
    assert (type(got), got.config) == (type(want), want.config)
    assert_same_bits(got.state_dict(), want.state_dict())
