import io
import json
import os
import stat
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import SAVED, assert_same_bits, run_python
from support.models import every_model, model, random_input

import cyops

# Written by cyops 0.1.0. Users hold such files, so these are never written again.
OLD_LAYERS = {
    "lstm": (
        cyops.LSTM,
        {
            "bidirectional": True, "proj_size": 1, "peepholes": True, "clip": 0.75,
            "activations": [("hardsigmoid", 0.25, 0.5), "tanh", "softsign"],
        },
    ),
    "gru": (cyops.GRU, {"num_layers": 2, "reset_after": False, "dtype": "float64"}),
    "rnn": (cyops.RNN, {"reverse": True, "bias": False, "nonlinearity": "relu"}),
}  # fmt: skip
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and limits")


def old_layer(name):
    kind, config = OLD_LAYERS[name]
    layer = kind(3, 2, **config)
    weights = {
        key: ((np.arange(array.size) * 5 + len(key)) % 17 / 16 - 0.5).reshape(array.shape)
        for key, array in layer.state_dict().items()
    }
    layer.load_state_dict(weights)
    return layer


def assert_same_layer(got, want):
    assert (type(got), got.config) == (type(want), want.config)
    assert_same_bits(got.state_dict(), want.state_dict())


@pytest.fixture
def path(tmp_path):
    old_layer("gru").save(tmp_path / "layer.npz")
    return tmp_path / "layer.npz"


@every_model
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_trip(rng, path, name, dtype):
    layer = model(name, dtype=dtype)
    layer.save(path)
    loaded = cyops.load(path)
    assert_same_layer(loaded, layer)
    x, state = random_input(rng, layer, [3, 1])
    assert_same_bits(loaded(x, [3, 1], state), layer(x, [3, 1], state))


@pytest.mark.parametrize("name", OLD_LAYERS)
def test_the_first_releases_files_load(name):
    assert_same_layer(cyops.load(SAVED / f"{name}.npz"), old_layer(name))


def test_numpy_reads_the_file_without_pickle(path):
    with np.load(path, allow_pickle=False) as file:
        entries = dict(file)
    assert (entries.pop("format_version"), entries.pop("kind")) == (1, "GRU")
    assert json.loads(str(entries.pop("config"))) == old_layer("gru").config
    assert_same_bits(entries, old_layer("gru").state_dict())


@pytest.mark.parametrize("name", ["plain", "weights.bin", "é" * 127])
@pytest.mark.parametrize("form", [str, Path, os.fsencode])
def test_the_path_is_used_exactly(tmp_path, monkeypatch, name, form):
    monkeypatch.chdir(tmp_path)
    old_layer("rnn").save(form(name))
    assert os.listdir() == [name]
    assert_same_layer(cyops.load(form(name)), old_layer("rnn"))


@posix
def test_permissions_and_links_behave_as_with_open(tmp_path, path):
    (tmp_path / "ordinary").write_bytes(b"")
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    path.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to(path.name)
    old_layer("rnn").save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert_same_layer(cyops.load(path), old_layer("rnn"))


def test_a_read_only_file_is_not_replaced(path):
    path.chmod(0o440)
    try:
        path.open("ab").close()
    except PermissionError:
        with pytest.raises(PermissionError):
            old_layer("gru").save(path)
    else:
        pytest.skip("root may write regardless")


def test_a_path_outside_ascii(tmp_path):
    (folder := tmp_path / "модели 模型 🎤").mkdir()
    for name, form in (("gru", str), ("rnn", os.fsencode)):
        old_layer(name).save(form(folder / "größe.npz"))
        assert_same_layer(cyops.load(form(folder / "größe.npz")), old_layer(name))
    assert os.listdir(folder) == ["größe.npz"]


def test_paths_that_are_no_file(tmp_path):
    pipes = ["pipe"] if os.name == "posix" else []
    for name in pipes:
        os.mkfifo(tmp_path / name)
    for call in (cyops.load, old_layer("rnn").save):
        for name in (*pipes, "."):
            with pytest.raises(ValueError, match="path must be a regular file"):
                call(tmp_path / name)
        with pytest.raises(FileNotFoundError, match=r"absent[/\\]+layer\.npz"):
            call(tmp_path / "absent" / "layer.npz")
        with pytest.raises(TypeError, match="path must be a file's name, got BytesIO"):
            call(io.BytesIO())
    assert os.listdir(tmp_path) == pipes


@posix
def test_a_full_disk_leaves_the_old_file_and_no_litter(path):
    before = path.read_bytes()
    code = f"""
        import resource, cyops
        resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))
        cyops.LSTM(64, 64).save({str(path)!r})"""
    assert "File too large" in run_python(code, check=False).stderr
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupt_leaves_the_old_file_and_no_litter(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        old_layer("rnn").save(path)
    assert_same_layer(cyops.load(path), old_layer("gru"))
    assert list(path.parent.iterdir()) == [path]


def test_damage_anywhere_is_refused_or_harmless(path):
    layer = old_layer("rnn")
    whole = (SAVED / "rnn.npz").read_bytes()
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place])
        with pytest.raises(ValueError, match="cannot load"):
            cyops.load(path)
        path.write_bytes(
            whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        )
        try:
            loaded = cyops.load(path)
        except ValueError as error:
            assert "cannot load" in str(error)
        else:
            assert_same_layer(loaded, layer)  # a date, say


def test_damage_deep_in_a_large_weight_is_refused(path):
    cyops.RNN(600, 600, rng=0).save(path)
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"CRC.*weight_hh_l0"):
        cyops.load(path)


def rewrite(path, changes, compression=zipfile.ZIP_STORED):
    """The saved GRU with entries replaced by arrays or raw bytes, or removed by None."""
    with np.load(SAVED / "gru.npz") as file:
        entries = dict(file) | changes
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in entries.items():
            if isinstance(value, bytes):
                archive.writestr(f"{name}.npy", value, compression, compresslevel=1)
            elif value is not None:
                with archive.open(f"{name}.npy", "w") as entry:
                    np.save(entry, value)


def config(**changes):
    return {"config": json.dumps(old_layer("gru").config | changes)}


def test_a_file_from_a_machine_of_the_other_byte_order(path):
    with np.load(path) as file:
        swapped = {name: a.astype(a.dtype.newbyteorder()) for name, a in file.items()}
    rewrite(path, swapped)
    assert_same_layer(cyops.load(path), old_layer("gru"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4, "config": None}, "got 4: it needs a newer cyops"),
        ({"format_version": None}, "no format_version"),
        ({"kind": "Transformer"}, "kind must be one of"),
        ({"config": "[" * 10000}, "cannot load"),
        (config(attention=True), "attention"),
        (config(hidden_size=-1), "hidden_size must be at least 1"),
        ({"bias_hh_l1": None}, r"missing \['bias_hh_l1'\]"),
        ({"extra": 1.0}, r"surplus \['extra'\]"),
        ({"bias_hh_l1": np.zeros(6, np.float32)}, r"must be float64 \(6,\), got float32"),
        ({"bias_hh_l1": np.zeros(6, object)}, "got object"),
    ],
)
def test_wrong_contents_are_named(path, changes, message):
    rewrite(path, changes)
    with pytest.raises(ValueError, match=message):
        cyops.load(path)


def header(descr, shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


LOAD_UNDER_A_CAP = """
import resource, cyops
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**25,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in paths:
    try:
        cyops.load(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_absurd_files_are_refused_within_32_megabytes(tmp_path):
    claims = [
        (config(num_layers=10**12), "its config needs"),
        (config(hidden_size=10**9), "its config needs"),
        (config(input_size=10**30), "its config needs"),
        ({"bias_ih_l0": header("<f8", (10**12,))}, "bias_ih_l0 must be float64 (6,)"),
        ({"format_version": header("<i8", (10**12,))}, "format_version must be int64 ()"),
        ({"config": header("<U500000000", ())}, "config must fit"),
        ({"kind": b"\x93NUMPY\x02\x00\xff\xff\xff\xff"}, "version 1.0"),
    ]
    expected = {}
    for index, (changes, message) in enumerate(claims):
        rewrite(tmp_path / str(index), changes)
        expected[str(index)] = message
    rewrite(
        tmp_path / "bomb", {"config": header("<U16777216", ()) + bytes(2**26)}, zipfile.ZIP_DEFLATED
    )
    expected["bomb"] = "compressed"
    size = 2**31
    endings = {
        "zeros": (b"\0", "not a zip file"),
        "directory": (
            struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, size, 0, 0),
            "list of entries",
        ),
    }
    for name, (ending, message) in endings.items():
        with open(tmp_path / name, "wb") as file:  # sparse, so it takes no room
            file.seek(size)
            file.write(ending)
        expected[name] = message

    result = run_python(f"paths = {[str(tmp_path / name) for name in expected]}{LOAD_UNDER_A_CAP}")
    for line, message in zip(result.stdout.splitlines(), expected.values(), strict=True):
        assert message in line


@pytest.mark.parametrize(
    "option", [{"proj_size": 1}, {"proj_size": 0}, {"peepholes": True}, {"nonlinearity": "relu"}]
)
def test_an_option_of_another_kind_is_refused(path, option):
    rewrite(path, config(**option))
    with pytest.raises(ValueError, match=f"options must be those of GRU, got {next(iter(option))}"):
        cyops.load(path)
