"""PyTorch's recurrent modules beside ours, and the forms in which they take sequences."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import cyops.torch
from support import assert_close

if not hasattr(torch.jit, "trace"):
    torch.jit.trace = torch.jit.script = lambda *_: pytest.skip("this PyTorch has no TorchScript")

TOLERANCE = {torch.float32: 5e-5, torch.float64: 1e-9}
CONFIGS = {
    "lstm": ("LSTM", {}),
    "lstm-both-ways": ("LSTM", {"num_layers": 3, "bidirectional": True}),
    "lstm-projected": ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
    "lstm-projected-no-bias": ("LSTM", {"num_layers": 2, "proj_size": 17, "bias": False}),
    "gru": ("GRU", {"num_layers": 2}),
    "gru-both-ways": ("GRU", {"num_layers": 4, "bidirectional": True, "bias": False}),
    "rnn": ("RNN", {"num_layers": 2, "bias": False}),
    "rnn-relu": ("RNN", {"num_layers": 3, "bidirectional": True, "nonlinearity": "relu"}),
}
FORMS = ("time-first", "batch-first", "unbatched", "packed", "unsorted")
LENGTHS = [2, 6, 1, 6, 3]

every_module = pytest.mark.parametrize("name", CONFIGS)
every_form = pytest.mark.parametrize("form", FORMS)
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
GRAPH_MAKERS = {
    "trace": torch.jit.trace,
    "export": lambda model, inputs: torch.export.export(model, inputs, strict=False).module(),
    "strict": lambda model, inputs: torch.export.export(model, inputs, strict=True).module(),
    "make_fx": lambda model, inputs: make_fx(model)(*inputs),
}
TRACERS = GRAPH_MAKERS | {
    "symbolic_trace": lambda model, _: torch.fx.symbolic_trace(model),
    "compile": lambda model, _: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


def modules(name, inputs=5, units=19, dtype=torch.float64, **options):
    """Ours and PyTorch's, with the same weights."""
    torch.manual_seed(0)
    kind, config = CONFIGS[name]
    ours, theirs = (
        getattr(library, kind)(inputs, units, **config | options, dtype=dtype)
        for library in (cyops.torch, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def tensors(result):
    if isinstance(result, PackedSequence):
        return [result.data]
    if isinstance(result, (tuple, list)):
        return [tensor for part in result for tensor in tensors(part)]
    return [] if result is None else [result]


def random_input(module, form="time-first", lengths=LENGTHS):
    """Sequences in that form and a state, all leaves of the graph."""
    dtype = next(module.parameters()).dtype

    def leaf(*shape):
        return torch.randn(shape, dtype=dtype, requires_grad=True)

    steps, batch = max(lengths), [] if form == "unbatched" else [len(lengths)]
    if form in ("packed", "unsorted"):
        lengths = sorted(lengths, reverse=True) if form == "packed" else lengths
        x = pack_sequence([torch.empty(n) for n in lengths], enforce_sorted=form == "packed")
        x = x._replace(data=leaf(sum(lengths), module.input_size))
    else:
        x = leaf(*([*batch, steps] if module.batch_first else [steps, *batch]), module.input_size)
    cells = module.num_layers * (1 + module.bidirectional)
    h = leaf(cells, *batch, module.proj_size or module.hidden_size)
    return x, (h, leaf(cells, *batch, module.hidden_size)) if module.mode == "LSTM" else h


def wavy_loss(result):
    """A loss whose gradient differs from element to element."""
    return sum((3 * tensor + 1).sin().sum() for tensor in tensors(result))


def both_passes(module, x, state, loss=wavy_loss, call=None):
    """The results, then the gradients of all that requires one."""
    torch.manual_seed(1)
    result = (module if call is None else call)(x, state)
    leaves = [t for t in tensors([x, state, *module.parameters()]) if t.requires_grad]
    return [*tensors(result), *torch.autograd.grad(loss(result), leaves, materialize_grads=True)]


def assert_match(got, want):
    for a, b in zip(tensors(got), tensors(want), strict=True):
        assert a.dtype == b.dtype
        assert_close(a.detach(), b.detach().numpy(), TOLERANCE[b.dtype])


def assert_same_training(ours, theirs, x, state, **options):
    assert_match(both_passes(ours, x, state, **options), both_passes(theirs, x, state, **options))
