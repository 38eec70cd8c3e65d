import numpy as np
import pytest
from support import assert_all_close, assert_same_bits, run_python
from support.models import model

import cyops

torch = pytest.importorskip("torch")

KINDS = [("LSTM", {}), ("GRU", {}), ("RNN", {"nonlinearity": "tanh"})]
KINDS.append(("RNN", {"nonlinearity": "relu"}))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "own"), [*KINDS, ("LSTM", {"proj_size": 3})])
@pytest.mark.parametrize("num_layers", [1, 3])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("bias", "dtype"), [(True, "float32"), (False, "float64")])
def test_modules_agree_on_ragged_batches(kind, own, num_layers, bidirectional, bias, dtype):
    dtype, rnn = getattr(torch, dtype), torch.nn.utils.rnn
    module = getattr(torch.nn, kind)(
        5, 11, num_layers, bias=bias, bidirectional=bidirectional, dtype=dtype, **own
    ).requires_grad_(False)
    options = own if kind == "RNN" else {}
    layer = getattr(cyops, kind).from_torch(module.state_dict(), **options)
    lengths, x = [2, 6, 1, 4], torch.randn(6, 4, 5, dtype=dtype)
    state = module(x)[1]
    y, final = module(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), state)
    got = layer(x, lengths, state)
    assert got[0].dtype == x.numpy().dtype
    assert_all_close(got, (rnn.pad_packed_sequence(y)[0], final))


@pytest.mark.parametrize(("kind", "own"), KINDS)
@pytest.mark.parametrize("bias", [False, True])
def test_cells_agree(kind, own, bias):
    cell = getattr(torch.nn, kind + "Cell")(5, 11, bias=bias, **own).requires_grad_(False)
    layer = getattr(cyops, kind).from_torch(cell.state_dict(), **own)
    state, want = layer.zero_state(3), None
    for x in torch.randn(4, 3, 5):
        want = cell(x, want)
        assert_all_close(layer.step(x, state), want[0] if kind == "LSTM" else want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_parameters_of_any_precision_widen_exactly(dtype):
    parameters = dict(torch.nn.GRU(3, 4, dtype=dtype).named_parameters())
    want = {name: value.detach().float().numpy() for name, value in parameters.items()}
    layer = cyops.GRU.from_torch(parameters)
    assert_same_bits(layer.state_dict(), want)
    layer.load_state_dict(parameters)
    assert_same_bits(layer.state_dict(), want)


def test_prefix_picks_one_module_with_or_without_its_dot(tmp_path):
    net = torch.nn.ModuleDict({"rnn": torch.nn.GRU(3, 4), "rnn2": torch.nn.GRU(4, 5)})
    np.savez(tmp_path / "net.npz", **net.state_dict())
    with np.load(tmp_path / "net.npz") as file:
        for prefix in ("rnn", "rnn."):
            layer = cyops.GRU.from_torch(file, prefix=prefix)
            assert_same_bits(layer.state_dict(), net["rnn"].state_dict())
    with pytest.raises(ValueError, match=r"prefix must be one of \['rnn.', 'rnn2.'\]"):
        cyops.GRU.from_torch(net.state_dict())


def test_a_layers_own_state_dict_comes_back():
    layer = model("lstm-projected")
    assert cyops.LSTM.from_torch(layer.state_dict()).config == layer.config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias_ih_l0": None}, r"missing \['net.bias_ih_l0'\]"),
        ({"weight_hh_l1": None}, r"missing \['net.weight_hh_l1'\]"),
        ({"weight_ih_l1": None}, "surplus .*net.weight_hh_l1"),
        ({"weight_ih_l0": None}, "must hold net.weight_ih_l0"),
        ({"layer_norm.weight": np.ones(4)}, "surplus .*net.layer_norm.weight"),
        ({"weight_ih_l99999999999": np.ones(4)}, "surplus .*l99999999999"),
        ({"weight_ih_l0": np.ones((16, 3), np.int8)}, "net.weight_ih_l0 .*quantised"),
        ({"weight_hh_l0": np.ones(16)}, "net.weight_hh_l0 must be 2-D"),
        ({"bias_hh_l1": np.ones(32)}, r"bias_hh_l1 must have shape \(16,\)"),
    ],
)
def test_wrong_weights_are_named(change, message):
    weights = torch.nn.LSTM(3, 4, 2).state_dict() | change
    weights = {f"net.{name}": value for name, value in weights.items() if value is not None}
    with pytest.raises(ValueError, match=message):
        cyops.LSTM.from_torch(weights, prefix="net.")


def test_mistaken_calls_are_explained():
    module = torch.nn.GRU(3, 4)
    with pytest.raises(ValueError, match=r"\(4 \* hidden, hidden\) for LSTM, got \(12, 4\)"):
        cyops.LSTM.from_torch(module.state_dict())
    with pytest.raises(TypeError, match=r"module.state_dict\(\), got GRU"):
        cyops.GRU.from_torch(module)
    with pytest.raises(ValueError, match=r"keys such as \['model', 'step'\]"):
        cyops.GRU.from_torch({"model": module.state_dict(), "step": 1})
    with pytest.raises(TypeError, match="nonlinearity"):
        cyops.RNN.from_torch(torch.nn.RNN(3, 4).state_dict())
    torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
    with pytest.raises(ValueError, match=r"surplus .*parametrizations.weight_hh_l0"):
        cyops.GRU.from_torch(module.state_dict())


def test_the_manuals_recipe_for_bfloat16_needs_no_pytorch(tmp_path):
    weights = torch.nn.GRU(2, 3).bfloat16().state_dict()
    pytest.importorskip("safetensors.torch").save_file(weights, tmp_path / "gru.safetensors")
    run_python(f"""
        import sys
        import ml_dtypes, safetensors.numpy, cyops
        layer = cyops.GRU.from_torch(safetensors.numpy.load_file("{tmp_path}/gru.safetensors"))
        assert layer.state_dict()["weight_hh_l0"].tolist() == {weights["weight_hh_l0"].tolist()}
        assert "torch" not in sys.modules
    """)
