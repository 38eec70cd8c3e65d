"""Whole converted models: training, files, compilers and transforms."""

import pickle

import pytest

pytest.importorskip("keras")

import keras
import numpy as np
from keras import layers, ops
from support import assert_all_close, run_python
from support.keras_calls import BACKEND, kernel_calls, to_numpy

from cyops.keras import convert, revert

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = np.random.default_rng(0).integers(0, 3, (10, 6))  # a third are masked
LABELS = np.linspace(-1, 1, 10, dtype=np.float32)
IS_OLDER_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)


class Wrapper(layers.Layer):
    """Keras finds its output's shape by tracing it."""

    def __init__(self, **options):
        super().__init__(**options)
        self.inner = layers.SimpleRNN(3)

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x, mask=None):
        return self.inner(x, mask=mask)


def make_model(change=lambda model: model, **options):
    keras.utils.set_random_seed(0)
    nested = keras.Sequential([layers.Bidirectional(layers.LSTM(3, return_sequences=True))])
    words = keras.Input([None], dtype="int32")
    x = change(nested)(layers.Embedding(3, 4, mask_zero=True)(words))
    model = keras.Model(words, layers.Dense(1)(change(Wrapper())(x)))
    model.compile(keras.optimizers.SGD(0.1), "mse", **options)
    return model


def work(model):
    """With a last batch of another size, and then another number of steps."""
    history = model.fit(WORDS, LABELS, batch_size=6, shuffle=False, verbose=0)
    return np.float32(history.history["loss"]), model.predict(WORDS[:, :4], verbose=0)


@pytest.fixture(scope="module")
def wanted():
    model = make_model()
    return [(work(model), model.get_weights()) for _ in range(3)]


def test_converting_and_reverting_between_fits(wanted):
    model = make_model()
    for change, want in zip([revert, convert, revert], wanted, strict=True):
        with kernel_calls() as rows:
            assert change(model) is model
            assert_all_close((work(model), model.get_weights()), want)
        on = {np.count_nonzero(words) for words in (WORDS[:6], WORDS[6:], WORDS[:, :4])}
        assert len(rows) == 9 and on <= set(rows) if change is convert else not rows


@pytest.mark.parametrize(
    "options",
    [{}, {"run_eagerly": True}, {"steps_per_execution": 2}, {"jit_compile": True}],
    ids=str,
)
def test_converting_before_the_model_is_built(wanted, options):
    if BACKEND == "torch" and "jit_compile" in options:
        pytest.skip("Inductor takes a minute; test_torch_compile has Dynamo's part")
    if BACKEND == "torch" and "steps_per_execution" in options and IS_OLDER_KERAS:
        pytest.skip("Keras 3.12 refuses steps_per_execution on PyTorch")
    with kernel_calls() as rows:
        model = make_model(convert, **options)
        assert_all_close((work(model), model.get_weights()), wanted[0])
    assert bool(rows) != (BACKEND == "tensorflow" and "jit_compile" in options)


def test_a_stateful_model_trains():
    def train(change):
        keras.utils.set_random_seed(0)
        parts = [keras.Input([6, 1], batch_size=5), layers.GRU(1, stateful=True)]
        model = change(keras.Sequential(parts))
        model.compile("sgd", "mse")
        model.fit(WORDS[..., None].astype("f"), LABELS, batch_size=5, shuffle=False, verbose=0)
        return to_numpy([model.trainable_variables, model.layers[0].states])

    assert_all_close(train(convert), train(revert))


@pytest.fixture
def model():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([6, 2]), layers.LSTM(3)])
    model(X)
    return convert(model)


X = np.random.default_rng(0).normal(size=(4, 6, 2)).astype(np.float32)


def test_files_stay_plain_keras(model, tmp_path):
    config, want = model.get_config(), to_numpy(model(X))
    model.save(tmp_path / "model.keras")
    assert b"cyops" not in (tmp_path / "model.keras").read_bytes() + pickle.dumps(model)
    with kernel_calls() as rows:
        assert_all_close(to_numpy(keras.saving.load_model(tmp_path / "model.keras")(X)), want)
    assert not rows and revert(model).get_config() == config


def test_import_cyops_loads_no_framework():
    code = "import sys, cyops; print(*{'keras', 'jax', 'tensorflow', 'torch'} & sys.modules.keys())"
    assert run_python(code).stdout.strip() == ""


@pytest.mark.parametrize("batch", [None, 4])
def test_an_export_has_kerass_own_loop(model, tmp_path, batch):
    want = model.predict(X, verbose=0)
    with kernel_calls() as rows:
        if BACKEND == "torch":
            import torch

            if IS_OLDER_KERAS:  # 3.12 has no such format
                program = torch.export.export(model, (torch.from_numpy(X),), strict=False)
                torch.export.save(program, tmp_path / "m.pt2")
            else:
                signature = [keras.InputSpec("float32", (4, 6, 2))]
                model.export(str(tmp_path / "m.pt2"), "torch", False, signature)
            got = torch.export.load(tmp_path / "m.pt2").module()(torch.from_numpy(X))
        else:
            tf = pytest.importorskip("tensorflow")
            signature = [keras.InputSpec("float32", (batch, 6, 2))]
            model.export(str(tmp_path), verbose=False, input_signature=signature)
            loaded = tf.saved_model.load(tmp_path)
            got = loaded.serve(X).numpy()
    assert not rows
    assert_all_close(to_numpy(got), want)


def test_vectorized_map(model):
    want = to_numpy(model(X))
    got = ops.vectorized_map(lambda x: model(x[None])[0], ops.convert_to_tensor(X))
    assert_all_close(to_numpy(got), want)


def second_derivative(function, x):
    if BACKEND == "jax":
        import jax

        return jax.grad(lambda x: jax.grad(function)(x).sum())(x)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = function(x)
            total = ops.sum(inner.gradient(y, x))
        return outer.gradient(total, x)
    import torch

    (first,) = torch.autograd.grad(function(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(first.sum(), x)


def test_second_derivatives_name_revert():
    layer, state = convert(layers.GRU(3)), ops.ones((4, 3))
    layer(X)
    for function, x in [(layer, X), (lambda h: layer(X, initial_state=[h]), state)]:
        with pytest.raises(Exception, match=r"cyops\.keras\.revert"):
            second_derivative(lambda x, f=function: ops.sum(f(x)), ops.convert_to_tensor(x))
    revert(layer)
    assert to_numpy(second_derivative(lambda x: ops.sum(layer(x)), ops.array(X)))[0].any()


@pytest.mark.skipif(BACKEND != "tensorflow", reason="TensorFlow's own")
def test_a_persistent_tape_round_a_graph(model):
    import tensorflow as tf

    def gradients():
        with tf.GradientTape(persistent=True) as tape:
            y = tf.function(model)(X)
        return to_numpy([tape.gradient(y, model.trainable_variables) for _ in range(2)])

    got = gradients()
    revert(model)
    assert_all_close(got, gradients())


@pytest.mark.skipif(BACKEND != "torch", reason="PyTorch's own")
@pytest.mark.slow
def test_torch_compile(model):
    import torch

    def both_passes(call):
        y = call(torch.from_numpy(X))
        return to_numpy(
            [y, torch.autograd.grad(y.sum(), [v.value for v in model.trainable_variables])]
        )

    with kernel_calls() as rows:
        assert_all_close(both_passes(torch.compile(model, backend="aot_eager")), both_passes(model))
    assert rows == [24, 24]


@pytest.mark.skipif(BACKEND != "jax", reason="JAX's own")
def test_jax_may_repeat_drop_and_batch_the_callbacks(model):
    import jax

    def transformed():
        def loss(x):
            return model(x).sum()

        jacobian = jax.jacrev(model)(X[:1])
        dropped = jax.jit(lambda x: jax.vjp(loss, x)[0])(X)
        return to_numpy([jax.jit(jax.grad(jax.checkpoint(loss)))(X), jacobian, dropped])

    got = transformed()
    revert(model)
    assert_all_close(got, transformed())
