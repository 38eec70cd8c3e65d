"""Each input of a recurrent node is honoured, proved harmless, warned of or refused."""

import numpy as np
import pytest
from support import assert_close
from support.onnx_models import (
    constant,
    gru,
    load_model,
    make_graph,
    make_model,
    make_node,
    nodes_of,
    onnx,
    random_weights,
    run_as_node,
    run_in_onnx_runtime,
)

import cyops

RNG = np.random.default_rng(0)
WEIGHTS = random_weights(RNG, "GRU")
INPUTS = {
    "X": RNG.normal(size=(5, 3, 4)).astype("f"),
    "given": RNG.normal(size=(1, 3, 6)).astype("f"),
    "ids": np.int64([[2, 0, 1]]),
    "flag": np.array(True),
}
CONSTANTS = WEIGHTS | {
    "learned": RNG.normal(size=(1, 3, 6)).astype("f"),
    "table": RNG.normal(size=(4, 6)).astype("f"),
    "repeated": np.ones((4, 6), "f"),
    "zero": np.array(0, "f"),
    "first": np.int64([0]),
    "two": np.array(2),
}


def with_state(text):
    start = "shape = Shape(given); zeros = ConstantOfShape(shape); "
    return make_model([*nodes_of(start + text), gru(state="h")], CONSTANTS, INPUTS)


def choice(condition, first, second):
    return (
        f"h = If<then_branch = a () => (float[1,3,6] p) {{ p = Identity({first}) }}, "
        f"else_branch = b () => (float[1,3,6] q) {{ q = Identity({second}) }}>({condition})"
    )


BY_SHAPE = "size = Size(X); many = Greater(size, two); "


@pytest.mark.parametrize(
    "text",
    [
        "h = Add(zeros, zero)",
        "h = Mul(zeros, learned)",
        "h = Mul(given, zero)",
        "small = Neg(zeros); both = Concat<axis = 0>(small, zeros); h = Gather(both, first)",
        "h = Sub(learned, learned)",
        "like = CastLike(zero, X); h = Expand(like, shape)",
        "nothing = Mul(table, zero); h = Gather(nothing, ids)",
        choice("flag", "zeros", "zeros"),
    ],
)
def test_a_state_that_is_provably_zero_loads(tmp_path, text):
    model = with_state(text)
    layer = load_model(model, tmp_path)["gru"]
    assert_close(layer(INPUTS["X"])[1], *run_in_onnx_runtime(model, INPUTS))


@pytest.mark.parametrize(
    "text",
    [
        "h = Gather(table, ids)",
        "h = Add(learned, given)",
        "h = Where(flag, learned, zeros)",
        "n = Cast<to = 7>(flag); a = Add(n, first); b = Add(a, n); row = Slice(table, a, b); "
        "h = Expand(row, shape)",
        "both = Concat<axis = 0>(given, zeros); h = Gather(both, first)",
        "odd = Hardmax(learned); h = Mul(odd, given)",
        choice("flag", "learned", "zeros"),
        BY_SHAPE + choice("many", "given", "zeros"),
    ],
)  # fmt: skip
def test_a_state_from_the_inputs_is_left_to_the_call(tmp_path, text):
    model = with_state(text)
    layer = load_model(model, tmp_path)["gru"]
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("h"))
    want, state = run_in_onnx_runtime(model, INPUTS)
    assert_close(layer(INPUTS["X"], state=state)[1], want)


@pytest.mark.parametrize(
    "text",
    [
        "h = Add(learned, zeros)",
        "h = Sigmoid(zeros)",
        "h = CastLike(learned, X)",
        "none = Mul(given, zero); h = Add(none, learned)",
        "h = Gather(repeated, ids)",
        "n = Shape(ids); at = ConstantOfShape<value = int64[1] {1}>(n); h = Gather(table, at)",
        "ones = Exp(zeros); some = Relu(learned); h = Mul(ones, some)",
        "row = Expand(learned, shape); h = Concat<axis = 0>(zeros, row)",
    ],
)
def test_a_state_shown_to_be_a_constant_other_than_zero_is_refused(tmp_path, text):
    with pytest.raises(ValueError, match=r"node 'gru' .* initial_h must be zero .* 'h'"):
        load_model(with_state(text), tmp_path)


@pytest.mark.parametrize(
    ("text", "is_zero"),
    [
        ("h = Sin(zeros)", True),
        ("a = Exp(zeros); b = Cos(zeros); h = Sub(a, b)", True),
        ("a = Exp(zeros); b = Neg(a); h = Relu(b)", True),
        ("both = Concat<axis = 0>(zeros, learned); h = Gather(both, first)", True),
        (BY_SHAPE + "h = Where(many, zeros, learned)", True),
        (BY_SHAPE + choice("many", "learned", "zeros"), False),
        ("size = Size(X); n = Cast<to = 1>(size); h = Add(zeros, n)", False),
        ("h = RandomNormalLike(given)", False),
    ],
)
def test_a_state_that_is_only_not_proved_zero_loads_with_a_warning(tmp_path, text, is_zero):
    model = with_state(text)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.warns(UserWarning, match=r"node 'gru' .* 'h', .* layer\(x, state=initial_h\)"):
        layer = cyops.load_onnx(tmp_path / "model.onnx")["gru"]
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("h"))
    want, state = run_in_onnx_runtime(model, INPUTS)
    assert_close(layer(INPUTS["X"], state=None if is_zero else state)[1], want)


@pytest.mark.parametrize("text", ["h = Identity(learned)", "h = Expand(learned, shape)"])
def test_a_state_that_is_an_input_with_a_default_loads_with_a_warning(tmp_path, text):
    model = with_state(text)
    model.graph.input.append(onnx.helper.make_tensor_value_info("learned", 1, (1, 3, 6)))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.warns(UserWarning, match=r"layer\(x, state=initial_h\)"):
        layer = cyops.load_onnx(tmp_path / "model.onnx")["gru"]
    (want,) = run_in_onnx_runtime(model, INPUTS | {"learned": INPUTS["given"]})
    assert_close(layer(INPUTS["X"], state=INPUTS["given"])[1], want)
    model.ir_version = 3  # which lists constants as inputs too
    with pytest.raises(ValueError, match="a constant other than zero"):
        load_model(model, tmp_path)


def test_zeros_padded_by_an_attribute_are_not_zero(tmp_path):
    def load(value):
        text = f"""shape = Shape(given); zeros = ConstantOfShape(shape);
            h = Pad<pads = [0, 0, 1, 0, 0, -1], value = {value}>(zeros)"""
        model = make_model([*nodes_of(text), gru(state="h")], WEIGHTS, INPUTS, opset=10)
        return load_model(model, tmp_path)

    assert list(load(0.0)) == ["gru"]
    with pytest.raises(UserWarning, match="initial_h, 'h', may hold numbers"):
        load(0.5)


@pytest.mark.parametrize(
    "text",
    [
        "both = Concat<axis = 0>(learned, given); h = Gather(both, first)",
        BY_SHAPE + choice("many", "learned", "given"),
        "like = other.ZerosLike(given); h = Add(like, learned)",
        "h = Identity(defined_later)",
    ],
)
def test_a_state_that_may_be_partly_fixed_warns(tmp_path, text):
    with pytest.raises(UserWarning, match=r"node 'gru' .* initial_h, 'h', may hold numbers"):
        load_model(with_state(text), tmp_path)


def test_sparse_constants_are_read(tmp_path):
    def model(name, array, flat):
        where = np.flatnonzero(array) if flat else np.argwhere(array)
        values = onnx.numpy_helper.from_array(array[array != 0], name)
        indices = onnx.numpy_helper.from_array(where)
        others = {key: value for key, value in WEIGHTS.items() if key != name}
        made = make_model([gru(state="h" * (name == "h"))], others, INPUTS)
        made.graph.sparse_initializer.append(
            onnx.helper.make_sparse_tensor(values, indices, array.shape)
        )
        return made

    for flat in (False, True):
        sparse = model("W", np.maximum(WEIGHTS["W"], 0), flat)
        layer = load_model(sparse, tmp_path)["gru"]
        assert_close(layer(INPUTS["X"])[1], *run_in_onnx_runtime(sparse, INPUTS))
    with pytest.raises(ValueError, match="initial_h must be zero"):
        load_model(model("h", CONSTANTS["learned"], True), tmp_path)


def test_a_state_and_weights_behind_thousands_of_nodes(tmp_path):
    chain = [make_node("Relu", [f"h{n}"], [f"h{n + 1}"]) for n in range(3000)]
    chain += [make_node("Neg", [f"w{n}"], [f"w{n + 1}"]) for n in range(1200)]
    nodes = [*chain, make_node("Identity", ["w1200"], ["W"]), gru(state="h3000")]
    constants = {"w0": WEIGHTS["W"], "R": WEIGHTS["R"], "B": WEIGHTS["B"]}
    layer = load_model(make_model(nodes, constants, INPUTS | {"h0": INPUTS["given"]}), tmp_path)
    assert_close(layer["gru"](INPUTS["X"])[0], cyops.GRU.from_onnx(**WEIGHTS)(INPUTS["X"])[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["added", "expanded", "packed"])
def test_a_learned_state_exported_by_pytorch_is_refused(tmp_path, way):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.h0 = torch.nn.GRU(4, 5), torch.nn.Parameter(torch.ones(1, 1, 5))

        def forward(self, x, lengths):
            batch = x.size(1)
            h = (
                self.h0 + x.new_zeros(1, batch, 5)
                if way == "added"
                else self.h0.repeat(1, batch, 1)
            )
            if way == "packed":  # which sorts the state by the values of `lengths`
                x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            return self.gru(x, h)[1]

    torch.onnx.export(
        Model(), (torch.ones(5, 3, 4), torch.tensor([2, 5, 3])), tmp_path / "model.onnx",
        dynamo=False, input_names=["x", "lengths"], dynamic_axes={"x": [0, 1]},
    )  # fmt: skip
    with pytest.raises(ValueError, match="initial_h must be zero"):
        cyops.load_onnx(tmp_path / "model.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["default", "given", "encoded"])
def test_packed_exports_load_without_a_warning(tmp_path, way):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(4, 6)

        def forward(self, x, lengths, h):
            h = self.gru(x)[1] if way == "encoded" else h if way == "given" else None
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            y, h = self.gru(packed, h)
            return torch.nn.utils.rnn.pad_packed_sequence(y)[0], h

    x, lengths, h = INPUTS["X"], np.int64([2, 5, 3]), INPUTS["given"]
    model, arguments = Model(), tuple(map(torch.tensor, (x, lengths, h)))
    torch.onnx.export(
        model, arguments, tmp_path / "model.onnx", dynamo=False, input_names=["x"],
        dynamic_axes={"x": [0, 1]},
    )  # fmt: skip
    *_, layer = load_model(onnx.load(tmp_path / "model.onnx"), tmp_path).values()
    state = {"default": None, "given": h, "encoded": layer(x)[1]}[way]
    assert_close(layer(x, lengths, state)[1], model(*arguments)[1].detach())


@pytest.mark.parametrize(
    "text",
    [
        "W = Conv<pads = [1, 1]>(V, kernel)",
        "W = ConvTranspose<pads = [1, 1]>(V, kernel)",
        'W = Resize<mode = "linear">(half, , scales)',
        "W = AveragePool<kernel_shape = [3], pads = [1, 1]>(V)",
        "wide = Concat<axis = 2>(V, V); W = MaxPool<kernel_shape = [2], strides = [2]>(wide)",
        "W = BatchNormalization(V, gain, gain, gain, gain)",
        "W = LayerNormalization(V, row)",
        "W = PRelu(V, row)",
        "W = Selu(V)",
        "W = OneHot(places, depth, pair)",
        "spectrum = DFT<axis = 1>(column); W = ReduceL2<axes = [3], keepdims = 0>(spectrum)",
    ],
    ids=lambda text: nodes_of(text)[-1].op_type,
)
def test_weights_from_any_operator_whose_work_has_a_bound(tmp_path, text):
    rng, V = np.random.default_rng(1), WEIGHTS["W"]
    constants = {
        "V": V, "R": WEIGHTS["R"], "B": WEIGHTS["B"], "half": V[..., :2], "column": V[..., None],
        "kernel": rng.uniform(-0.2, 0.2, (18, 18, 3)).astype("f"), "scales": np.float32([1, 1, 2]),
        "gain": rng.uniform(0.5, 1, 18).astype("f"), "row": V[0, 0], "pair": V[0, 0, :2],
        "places": rng.integers(4, size=(1, 18)), "depth": np.array(4),
    }  # fmt: skip
    model = make_model([*nodes_of(text), gru()], constants, INPUTS)
    layer = load_model(model, tmp_path)["gru"]
    assert_close(layer(INPUTS["X"])[1], *run_in_onnx_runtime(model, INPUTS))


@pytest.mark.parametrize("opset", [12, 13])
@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -2>", "<axis = 2>"])
@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
def test_a_softmax_has_the_meaning_of_its_opset(tmp_path, operator, axis, opset):
    constants = {"V": WEIGHTS["W"], "R": WEIGHTS["R"], "B": WEIGHTS["B"]}
    model = make_model([*nodes_of(f"W = {operator}{axis}(V)"), gru()], constants, INPUTS, opset)
    layer = load_model(model, tmp_path)["gru"]
    assert_close(layer(INPUTS["X"])[1], *run_in_onnx_runtime(model, INPUTS))


@pytest.mark.parametrize("text", ["W = Add<broadcast = 1, axis = 1>(V, row)", "W = PRelu(V, row)"])
def test_broadcasting_from_before_opset_7_is_refused(tmp_path, text):
    constants = {"V": WEIGHTS["W"], "row": np.ones(18, "f"), "R": WEIGHTS["R"], "B": WEIGHTS["B"]}
    with pytest.raises(ValueError, match="must broadcast as opset 7 does"):
        load_model(make_model([*nodes_of(text), gru()], constants, INPUTS, 6), tmp_path)


@pytest.mark.parametrize("like", ["X", "declared_nowhere"])
def test_weights_take_the_type_of_a_value_known_only_at_run_time(tmp_path, like):
    constants = WEIGHTS | {"W64": WEIGHTS["W"].astype(np.float64)}
    del constants["W"]
    nodes = nodes_of(f"t = Transpose(X); declared_nowhere = Relu(t); W = CastLike(W64, {like})")
    model = make_model([*nodes, gru()], constants, INPUTS)
    layer = load_model(model, tmp_path)["gru"]
    assert layer.config["dtype"] == "float32"
    assert_close(layer(INPUTS["X"])[1], *run_in_onnx_runtime(model, INPUTS))


def test_lengths_that_the_model_sets_itself_warn(tmp_path):
    lengths = {"n": np.int32([2, 5, 1])}
    assert load_model(make_model([gru(lengths="n")], WEIGHTS, INPUTS | lengths), tmp_path)
    filled = nodes_of(
        "size = Shape<start = 1>(ids); n = ConstantOfShape<value = int32[1] {2}>(size)"
    )
    for nodes, constants in ((filled, {}), ([constant("n", lengths["n"])], {}), ([], lengths)):
        model = make_model([*nodes, gru(lengths="n")], WEIGHTS | constants, INPUTS)
        with pytest.raises(UserWarning, match=r"sequence_lens, 'n'.* layer\(x, lengths\)"):
            load_model(model, tmp_path)
    with pytest.warns(UserWarning, match="sequence_lens") as caught:
        layer = cyops.load_onnx(tmp_path / "model.onnx")["gru"]
    assert caught[0].filename == __file__
    assert_close(layer(INPUTS["X"], lengths["n"])[1], *run_in_onnx_runtime(model, INPUTS))


def test_a_layout_warns_and_a_surplus_input_is_refused(tmp_path):
    with pytest.raises(UserWarning, match=r"layout=1.* batch_first=True"):
        load_model(make_model([gru(layout=1)], WEIGHTS, INPUTS), tmp_path)
    node = gru()
    node.input.append("given")
    with pytest.raises(ValueError, match="at most 6 inputs, got 7"):
        load_model(make_model([node], WEIGHTS, INPUTS), tmp_path)


def loop(operator, nodes, initial):
    inputs = {"step": np.array(0), "go": np.array(True), "h": INPUTS["given"]}
    if operator == "Scan":
        body = make_graph(nodes, {}, {"h": INPUTS["given"], "row": INPUTS["X"][0]})
        return make_node("Scan", [initial, "X"], ["out"], "cell", body=body, num_scan_inputs=1)
    return make_node(
        "Loop", ["two", "", initial], ["out"], "cell", body=make_graph(nodes, {}, inputs)
    )


@pytest.mark.parametrize("operator", ["Loop", "Scan"])
def test_recurrences_written_as_loops(tmp_path, operator):
    def load(nodes, initial):
        nodes = [gru("a", "y1"), loop(operator, nodes, initial), gru("b", "y2")]
        zeros = {"zeros": np.zeros((1, 3, 6), "f")}
        return load_model(make_model(nodes, CONSTANTS | zeros, INPUTS), tmp_path)

    with pytest.raises(UserWarning, match=f"the {operator} node 'cell' .* gives no layer"):
        load(nodes_of("next = Tanh(h)"), "given")
    for initial in ("given", "zeros"):
        assert list(load([gru(state="h")], initial)) == ["a", "gru", "b"]
    with pytest.raises(UserWarning, match="initial_h, 'h', may hold numbers"):
        load([gru(state="h")], "learned")


@pytest.mark.parametrize("text", ["y = aten.lstm(X)", 'y = aten.ATen<operator = "gru">(X)'])
def test_a_foreign_operator_that_sounds_recurrent_warns(tmp_path, text):
    with pytest.raises(UserWarning, match=r"the aten\.\w+ node 'y' .* gives no layer"):
        load_model(make_model(nodes_of(text), {}, INPUTS), tmp_path)


def test_the_differences_from_onnx_runtime_that_the_manual_lists(tmp_path):
    inputs = INPUTS | {"n": np.int32([5, 0, 2])}
    model = make_model([gru(state="given", lengths="n")], WEIGHTS, inputs)
    _, got = run_as_node(
        load_model(model, tmp_path)["gru"], inputs["X"], inputs["n"], inputs["given"]
    )
    (want,) = run_in_onnx_runtime(model, inputs)
    assert_close(got[:, [0, 2]], want[:, [0, 2]])
    assert_close(got[:, 1], inputs["given"][:, 1])
    assert not want[:, 1].any()

    def both(**alpha):
        node = gru(activations=["Sigmoid", "ThresholdedRelu"], **alpha)
        model = make_model([node], WEIGHTS, INPUTS)
        return load_model(model, tmp_path)["gru"](INPUTS["X"])[1], *run_in_onnx_runtime(
            model, INPUTS
        )

    ours, theirs = both()
    assert_close(ours, both(activation_alpha=[1.0])[1])
    assert_close(both(activation_alpha=[0.0])[0], theirs)
