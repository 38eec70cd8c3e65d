"""What `load_onnx` reads, and how much it computes."""

import tracemalloc

import numpy as np
import pytest
from support import assert_close
from support.onnx_models import (
    gru,
    load_model,
    make_model,
    make_node,
    nodes_of,
    onnx,
    random_weights,
    run_in_onnx_runtime,
)

import cyops

RNG = np.random.default_rng(0)
WEIGHTS, X = random_weights(RNG, "GRU"), {"X": RNG.normal(size=(5, 3, 4)).astype("f")}
OTHERS = {name: WEIGHTS[name] for name in "RB"}
SMALL = {
    "one": np.ones((1, 1), "f"),
    "row": np.ones((1, 20000), "f"),
    "column": np.ones((20000, 1), "f"),
    "line": np.ones(20000, "f"),
    "nothing": np.ones((0, 2**15, 2**15), "f"),
    "huge": np.int64([2**15, 2**15]),
    "pads": np.int64([0, 2**30, 0, -(2**30)]),
    "indices": np.zeros((20000, 1), np.int64),
    "stop": np.array(2**30),
    "step": np.array(1),
    "signal": np.ones((1, 1, 20000), "f"),
    "taps": np.ones((1, 1, 10000), "f"),
    "tall": np.ones((20000, 1, 1), "f"),
    "scales": np.float32([1, 20000, 1]),
    "pair": np.float32([0, 1]),
}


@pytest.mark.parametrize(
    "text",
    [
        "W = ConstantOfShape(huge)",
        "W = Expand(one, huge)",
        "W = Tile(one, huge)",
        "W = Range(step, stop, step)",
        "W = Pad(one, pads)",
        "W = Add(row, column)",
        "W = MatMul(column, row)",
        "W = Gemm<transA = 1, transB = 1>(row, column)",
        'W = Einsum<equation = "i,j->ij">(line, line)',
        "W = Gather(row, indices)",
        "W = GatherND(row, indices)",
        "W = ReduceMean<axes = [0]>(nothing)",
        "W = Conv(signal, taps)",
        "W = Conv<pads = [0, 1000000000], strides = [1000000000]>(signal, signal)",
        "W = ConvTranspose<strides = [100000]>(signal, taps)",
        "W = MaxPool<kernel_shape = [1], pads = [0, 1000000000]>(R)",
        "W = Resize(signal, , scales)",
        "W = OneHot(huge, stop, pair)",
        "W = DFT(tall, stop)",
        "W = Split<num_outputs = 1000000000>(line)",
        f"W = Concat<axis = 0>({', '.join(['line'] * 5000)})",
    ],
    ids=lambda text: text[4:10],
)
def test_work_past_the_limit_is_refused_before_it_starts(tmp_path, text):
    import onnx.reference  # noqa: F401 (its memory is not the model's)

    model = make_model([*nodes_of(text), gru()], OTHERS | SMALL, X)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"node 'gru' .* load_onnx's limit of [\d,]+ computed"):
            load_model(model, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_the_limit_is_for_all_nodes_together(tmp_path):
    chain = [make_node("Identity", [f"w{n}"], [f"w{n + 1}"]) for n in range(200)]
    nodes = [*nodes_of("w0 = ConstantOfShape(size)"), *chain, *nodes_of("W = Neg(w200)"), gru()]
    with pytest.raises(ValueError, match=r"limit of .* the Identity node"):
        load_model(make_model(nodes, OTHERS | {"size": np.int64([2**20])}, X), tmp_path)


def test_the_limit_grows_with_the_models_own_data(tmp_path):
    """This takes more work than a model of no size is allowed."""
    weights = random_weights(RNG, "GRU", inputs=2**17)
    chain = [make_node("Identity", [f"w{n}"], [f"w{n + 1}"]) for n in range(40)]
    nodes = [*chain, *nodes_of("W = Identity(w40)"), gru()]
    model = make_model(nodes, OTHERS | {"w0": weights["W"]}, X)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    assert cyops.load_onnx(tmp_path / "model.onnx")["gru"].config["input_size"] == 2**17


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("W = RoiAlign<sampling_ratio = 1000000>(R, one, step)", "can bound, got RoiAlign"),
        ("W = Conv<strides = [0]>(signal, signal)", "can bound, got Conv"),
        ("W = Gemm(tall, tall)", "can bound, got Gemm"),
        ('W = Constant<value_strings = ["text"]>()', "must compute numbers"),
        ("W = Trilu(line)", "can bound, got Trilu"),
        ("W = Concat<axis = 1000000000>(line)", "axis of node 'W' must exist"),
        ("W = Cast<to = 8>(line)", "must compute numbers"),
        ('W = Constant<value_string = "text">()', "must compute numbers"),
    ],
)
def test_work_that_cannot_be_bounded_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load_model(make_model([*nodes_of(text), gru()], OTHERS | SMALL, X), tmp_path)


def test_a_huge_zero_state_is_never_made(tmp_path):
    nodes = [*nodes_of("h = ConstantOfShape(huge)"), gru(state="h")]
    assert list(load_model(make_model(nodes, WEIGHTS | SMALL, X), tmp_path)) == ["gru"]


def external(name, array, location):
    tensor = onnx.numpy_helper.from_array(array, name)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return tensor


def write_model(path, location):
    model = make_model([gru()], OTHERS, X)
    model.graph.initializer.append(external("W", WEIGHTS["W"], location))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())


def test_a_model_and_its_data_as_links_into_one_folder(tmp_path):
    write_model(tmp_path / "blobs/1", "model.onnx.data")
    WEIGHTS["W"].tofile(tmp_path / "blobs/2")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "model.onnx").symlink_to("../blobs/1")
    (snapshot / "model.onnx.data").symlink_to("../blobs/2")
    layer = cyops.load_onnx(snapshot / "model.onnx")["gru"]
    assert_close(layer(X["X"])[1], *run_in_onnx_runtime(snapshot / "model.onnx", X))


@pytest.mark.parametrize("location", ["../model-data/W", "{}/model-data/W", "link", "folder/W"])
def test_data_outside_the_models_folder_is_refused(tmp_path, location):
    write_model(tmp_path / "model/model.onnx", location.format(tmp_path))
    (tmp_path / "model-data").mkdir()
    WEIGHTS["W"].tofile(tmp_path / "model-data/W")
    (tmp_path / "model/link").symlink_to("../model-data/W")
    (tmp_path / "model/folder").symlink_to("../model-data")
    with pytest.raises(ValueError, match="inside the model's folder"):
        cyops.load_onnx(tmp_path / "model/model.onnx")


@pytest.mark.parametrize("role", ["W", "h"])
def test_an_attributes_data_is_not_sought_in_the_working_folder(tmp_path, monkeypatch, role):
    monkeypatch.chdir(tmp_path)
    fill = np.float32([role == "W"])
    fill.tofile("fill")
    node = make_node("ConstantOfShape", ["size"], [role], value=external("", fill, "fill"))
    constants = (OTHERS if role == "W" else WEIGHTS) | {"size": np.int64([1, 18, 4])}
    (folder := tmp_path / "model").mkdir()
    model = make_model([node, gru(state="h" * (role == "h"))], constants, X)
    with pytest.raises(ValueError, match=r"No such file .*model/fill"):
        load_model(model, folder)
    fill.tofile(folder / "fill")
    weight = load_model(model, folder)["gru"].state_dict()["weight_ih_l0"]
    assert (weight == 1).all() == (role == "W")
