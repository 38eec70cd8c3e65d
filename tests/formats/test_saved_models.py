"""Dicts of layers and arrays, and dense layers, in files of format version 2."""

import io
import json
import os
import zipfile

import numpy as np
import pytest
from support import AWKWARD, SAVED, assert_same_bits

import cyops
from cyops._formats import archive

# The first file of a dict. Users hold such files, so it is never written again.
STORED = SAVED / "model.npz"


def patterned(layer):
    layer.load_state_dict(
        {
            name: ((np.arange(w.size) * 5 + len(name)) % 17 / 16 - 0.5).reshape(w.shape)
            for name, w in layer.state_dict().items()
        }
    )
    return layer


def stored_model():
    conv = cyops.Conv1d(2, 3, 2, stride=2, padding=(2, 1), dilation=3, activation=("elu", 0.5))
    return {
        "front/conv": patterned(conv),
        "rnn": patterned(cyops.RNN(3, 2, bias=False, dtype=np.float64)),
        "head": patterned(cyops.Linear(2, 3, activation="relu")),
        "embedding": np.arange(6, dtype=np.float32).reshape(3, 2),
        "tokens": np.array(["", "a", "é"]),
    }


def assert_same_item(got, want):
    assert type(got) is type(want)
    if isinstance(want, np.ndarray):
        assert_same_bits(got, want)
    else:
        assert got.config == want.config
        assert_same_bits(got.state_dict(), want.state_dict())


def assert_same_model(got, want):
    assert list(got) == list(want)
    for name, item in want.items():
        assert_same_item(got[name], item)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def test_the_first_file_loads():
    model = cyops.load(STORED)
    small = model.pop("small head")
    assert_same_model(model, stored_model())
    assert small.config == model["head"].config | {"weight_dtype": "int8"}
    np.testing.assert_allclose(small(np.eye(2)), model["head"](np.eye(2)), atol=0.01)


def test_layers_round_trip_together_and_alone(path):
    model = stored_model() | {"int8": cyops.GRU(2, 3).quantize("int8")}
    model["int16"] = model["again"] = model["head"].quantize("int16")
    cyops.save(path, model)
    assert_same_model(cyops.load(path), model)
    for name, version in {"front/conv": 2, "head": 2, "int16": 2, "rnn": 1}.items():
        cyops.save(path, model[name])
        assert_same_item(cyops.load(path), model[name])
        with np.load(path) as file:
            assert file["format_version"] == version


def test_any_names_and_none(path):
    names = [
        "",
        "kind",
        "file",
        "0",
        "a/b",
        "../x",
        "A",
        "a",
        "a.npy",
        "a\0",
        "\ud800",
        "é" * 10**5,
    ]
    for model in ({name: np.array(len(name)) for name in names}, {}):
        cyops.save(path, model)
        assert_same_model(cyops.load(path), model)


def test_arrays_as_users_hold_them(path):
    numbers = np.arange(6.0).reshape(2, 3)
    arrays = {held: hold(numbers) for held, hold in AWKWARD.items()}
    arrays |= {code: numbers.astype(code) for code in "?bQeFSU"} | {"empty": numbers[:0]}
    others = {"list": [[1, 2]], "number": 0.5, "text": "", "long": "x" * 2**22 + "y", "b": [b"b"]}
    words = ["a", "", "b\0c"]
    texts = {"words": words, "objects": np.array(words, object)}
    if hasattr(np.dtypes, "StringDType"):
        texts["strings"] = np.array(words, "T")
    cyops.save(path, arrays | others | texts)
    loaded = cyops.load(path)
    want = arrays | {name: np.array(value) for name, value in others.items()}
    assert_same_model(loaded, want | dict.fromkeys(texts, np.array(words)))
    assert all(array.flags.writeable for array in loaded.values())


def test_tensors_as_users_hold_them(path):
    torch = pytest.importorskip("torch")
    numbers = torch.arange(6.0).reshape(2, 3)
    weight = torch.nn.Parameter(numbers)
    tensors = {"plain": numbers, "weight": weight, "result": 1 * weight, "half": weight.bfloat16()}
    cyops.save(path, tensors)
    assert_same_model(cyops.load(path), dict.fromkeys(tensors, numbers.numpy()))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        ([1.0], TypeError, "model must be a dict of layers and arrays, or a layer, got list"),
        ({1: 1.0}, TypeError, "names must be strings, got 1"),
        ({"\ud83d\ude00": 1, "😀": 2}, ValueError, "names must not hold a pair of surrogates"),
        ({"a": {"b": 1.0}}, TypeError, r"model\['a'\] must be a cyops layer or an array.*got dict"),
        ({"a": None}, TypeError, "got NoneType"),
        ({"a": io.TextIOWrapper(io.BytesIO())}, TypeError, "got TextIOWrapper"),
        ({"a": [cyops.Linear(1, 1)]}, TypeError, "got list of dtype object"),
        ({"a": np.zeros(1, "M8[s]")}, TypeError, "datetime64"),
        ({"a": [[1], [2, 3]]}, ValueError, r"model\['a'\] must be a rectangular array"),
        ({"a": ["x", 1]}, ValueError, "only numbers or only text"),
        ({"a": ["x", "\0"]}, ValueError, "ends in a NUL"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(path, model, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        cyops.save(path, model)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_an_interrupt_leaves_the_old_file(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cyops.save(path, stored_model())
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_no_file_is_written_with_more_entries_than_load_takes(path, monkeypatch):
    monkeypatch.setattr(archive, "_DIRECTORY_LIMIT", 2000)
    model = {}
    with pytest.raises(ValueError, match="list of entries must fit 2000 bytes"):
        for number in range(100):
            model[str(number)] = number
            cyops.save(path, model)
    assert len(cyops.load(path)) == len(model) - 1 > 10


def test_damage_anywhere_is_refused_or_harmless(path):
    whole, model = STORED.read_bytes(), cyops.load(STORED)
    for place in range(0, len(whole), 41):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        for content in (damaged, whole[:place]):
            path.write_bytes(content)
            try:
                assert_same_model(cyops.load(path), model)
            except ValueError as error:
                assert "cannot load" in str(error)


def head(**changes):
    return {"2/config": json.dumps(stored_model()["head"].config | changes)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 1}, "format_version must be 2 for a dict"),
        ({"names": None}, "it has no names"),
        ({"names": '"abcdef"'}, "names must list different strings"),
        ({"names": '["a", "a"]'}, "names must list different strings"),
        ({"names": '["a"]'}, r"surplus \['1', '2'"),
        ({"3": None}, "in 'embedding', it has no 3"),
        ({"3": np.zeros(2, object)}, "in 'embedding', it must hold numbers or text, got object"),
        ({"2": 1.0}, "in 'head', the weights must match"),
        ({"2/bias": None}, r"in 'head', .*missing \['2/bias'\]"),
        ({"2/kind": "dict"}, "kind must be one of"),
        (head(stride=2), "in 'head', .*stride"),
        (head(in_features=10**12), "its config needs"),
        ({"5/weight_scale": np.full(3, np.nan, "f")}, "in 'small head', weight_scale must be fin"),
    ],
)
def test_an_edited_file_is_refused_with_the_cause(path, changes, message):
    with np.load(STORED) as file:
        entries = dict(file) | changes
    with open(path, "wb") as file:
        np.savez(file, **{name: value for name, value in entries.items() if value is not None})
    with pytest.raises(ValueError, match=message):
        cyops.load(path)


@pytest.mark.parametrize(("descr", "message"), [("<f8", "must fit"), ("<U0", "numbers or text")])
def test_an_array_that_claims_more_than_the_file_has_is_refused(path, descr, message):
    with open(path, "wb") as file:
        np.savez(file, format_version=2, kind="dict", names='["a"]')
    with zipfile.ZipFile(path, "a") as file, file.open("0.npy", "w") as entry:
        header = {"descr": descr, "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(entry, header)
    with pytest.raises(ValueError, match=message):
        cyops.load(path)
