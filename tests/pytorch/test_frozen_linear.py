"""`quantize(model, dtype, linear=True)`."""

import pickle
from copy import deepcopy

import pytest

pytest.importorskip("torch")

import torch
from support import assert_close, assert_same_bits
from torch import nn

import cyops
from cyops.torch import quantize, revert


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", ["float32", "int16", "int8"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(256,), (0, 256), (3, 5, 256)])
def test_it_has_the_bits_of_our_layer(dtype, bias, shape):
    module, x = (
        nn.Linear(256, 300, bias),
        torch.randn(*shape[::-1]).permute(*range(len(shape))[::-1]),
    )
    layer = cyops.Linear.from_torch(module.state_dict())
    layer = layer if dtype == "float32" else layer.quantize(dtype)
    assert_same_bits(quantize(module, dtype, linear=True)(x), layer(x))
    assert isinstance(module, nn.Linear) and f"cyops=frozen {dtype}" in str(module)


def test_only_large_plain_ones_and_only_if_asked():
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(256, 256))
    model = nn.ModuleList([nn.GRU(4, 4), nn.Linear(256, 256), nn.Linear(9000, 9), computed])
    assert str(quantize(model, "int8")).count("cyops") == 1
    with pytest.warns(UserWarning, match=r"model\.3 .*not plain"):
        assert str(quantize(model, "int8", linear=True)).count("cyops") == 2
    assert type(revert(model)[1]) is nn.Linear and type(model[1].weight) is nn.Parameter


def test_parents_that_read_the_weights_keep_working():
    layer = nn.TransformerEncoderLayer(256, 4, 256, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 256)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    want = model(x, src_key_padding_mask=padding)
    got = quantize(model, "int16", linear=True)(x, src_key_padding_mask=padding)
    assert_close(got[~padding], want[~padding], 1e-3)


@pytest.mark.parametrize("copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_ties_hold_and_writes_are_seen(copy):
    model = nn.Sequential(nn.Embedding(256, 256), nn.Linear(256, 256), nn.Linear(256, 256))
    model[2].weight, tokens = model[0].weight, torch.arange(4)
    want = quantize(model, "int16", linear=True)(tokens)
    model = copy(model)
    assert model[2].weight is model[0].weight
    assert_same_bits(model(tokens), want)
    model[0].weight.data.mul_(2)
    assert_close(model(tokens), revert(deepcopy(model))(tokens), 1e-3)


def test_dtypes_and_refusals():
    module, x = quantize(nn.Linear(256, 256), "int16", linear=True), torch.randn(2, 256)
    with torch.autocast("cpu"):
        assert module(x).dtype == module(x.bfloat16()).dtype == torch.bfloat16
    with torch.enable_grad(), pytest.raises(RuntimeError, match="has no backward pass"):
        module(x).sum().backward()
    with pytest.raises(ValueError, match="256 features"):
        module(x[:, 1:])
    torch.compiler.reset()
    assert_same_bits(torch.compile(module, backend="eager")(x), module(x))
    assert module.double()(x.double()).dtype == torch.float64
