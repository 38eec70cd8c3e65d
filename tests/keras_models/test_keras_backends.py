"""What the backends keep, copy, save and interrupt."""

import copy
import gc
import pickle
import signal
import threading
import weakref
from unittest import mock

import pytest

pytest.importorskip("keras")

import keras
import numpy as np
from keras import layers
from support import assert_all_close, run_python
from support.keras_calls import BACKEND, kernel_calls, to_numpy

from cyops.keras import convert, revert
from cyops.keras._arrays import Loop

pytestmark = pytest.mark.filterwarnings("ignore")
on_jax = pytest.mark.skipif(BACKEND != "jax", reason="JAX's own")
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="TensorFlow's own")

X = np.random.default_rng(0).normal(size=(4, 6, 2)).astype(np.float32)
Y = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)


def make_model(change=convert, **options):
    """Only the layer is converted, and the model is built round it."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([6, 2]), change(layers.LSTM(3))])
    model.compile("adam", "mse", **options)
    return model


def test_a_deleted_model_is_freed():
    def train():
        model = make_model()
        model.fit(X, Y, verbose=0)
        model.predict(X, verbose=0)
        layer = model.layers[0]
        kernel = layer.cell.kernel.value
        memory = kernel.handle if BACKEND == "tensorflow" else kernel
        return [*map(weakref.ref, [model, layer, memory])]

    references = train()
    keras.backend.clear_session()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@on_tensorflow
def test_a_deleted_graph_is_freed():
    import tensorflow as tf

    model = make_model()

    def gradient(x):
        with tf.GradientTape() as tape:
            y = model(x)
        return tape.gradient(y, model.trainable_variables)

    graph = weakref.ref(tf.function(gradient).get_concrete_function(X).graph)
    gc.collect()
    assert graph() is None


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_reads_its_own_weights(duplicate):
    model = make_model()
    want, twin = to_numpy(model(X)), duplicate(model)
    model.set_weights([0 * weight for weight in model.get_weights()])
    assert_all_close(to_numpy(twin(X)), want)


@on_jax
def test_nnx_copies_read_their_own_weights():
    pytest.importorskip("flax")
    code = """
        import jax
        import keras
        import numpy as np
        from flax import nnx
        from support import assert_all_close
        from support.keras_calls import kernel_calls, to_numpy

        from cyops.keras import convert, revert

        x = np.random.default_rng(0).normal(size=(4, 6, 2)).astype(np.float32)

        def work(change):
            keras.utils.set_random_seed(0)
            layer = keras.layers.LSTM(3)
            layer(x)
            weights = nnx.DiffState(0, lambda _, variable: variable.trainable)
            grads = nnx.grad(lambda layer: layer(x).sum(), argnums=weights)(change(layer))
            twin = nnx.clone(layer)
            layer.cell.kernel.assign(2 * layer.cell.kernel.value)
            outputs = [nnx.jit(lambda layer: layer(x))(each) for each in (layer, twin)]
            return to_numpy([jax.tree.leaves(grads), outputs])

        with kernel_calls() as rows:
            got = work(convert)
        assert_all_close(got, work(revert))
        print(len(rows), sum(part.any() for part in got))
    """
    assert run_python(code, KERAS_NNX_ENABLED="true").stdout.strip() == "3 5"


@on_jax
def test_sharded_calls_have_kerass_gradients():
    code = """
        import jax
        import keras
        import numpy as np
        from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
        from support import assert_all_close
        from support.keras_calls import kernel_calls, to_numpy

        from cyops.keras import convert

        x = np.random.default_rng(0).normal(size=(4, 6, 2)).astype(np.float32)
        keras.utils.set_random_seed(0)
        layer = keras.layers.LSTM(3, return_sequences=True)
        layer.build(x.shape)
        weights = [weight.value for weight in layer.trainable_variables]

        def call(weights, x):
            return layer.stateless_call(weights, layer.non_trainable_variables, x)[0]

        def gradients(function, x):
            loss = lambda *inputs: jax.numpy.sin(function(*inputs)).sum()
            return to_numpy(jax.jit(jax.grad(loss, (0, 1)))(weights, x))

        want = gradients(call, x)
        convert(layer)
        mesh = Mesh(jax.devices(), ["batch"])
        shared, split = PartitionSpec(), PartitionSpec("batch")
        sharded = jax.shard_map(call, mesh=mesh, in_specs=(shared, split), out_specs=split)
        with kernel_calls() as rows:
            assert_all_close(gradients(sharded, x), want)
        print(rows)
        mesh = Mesh(jax.devices(), ["batch"], axis_types=(AxisType.Explicit,))
        weights = jax.device_put(weights, NamedSharding(mesh, shared))
        assert_all_close(gradients(call, jax.device_put(x, NamedSharding(mesh, split))), want)
    """
    assert run_python(code, JAX_NUM_CPU_DEVICES="2").stdout.strip() == "[12, 12]"


@on_jax
def test_debug_nans_does_not_read_the_unwritten_part_of_the_tape():
    import jax

    layer, forward = layers.GRU(3), Loop.forward
    layer.build(X.shape)

    def forward_in_used_memory(loop, results, tape, inputs):
        tape.fill(np.nan)
        forward(loop, results, tape, inputs)

    def gradient():
        with jax.debug_nans(True):
            return to_numpy(jax.grad(lambda x: layer(x, mask=X[..., 0] > 0).sum())(X))

    want = gradient()
    convert(layer)
    with mock.patch.object(Loop, "forward", forward_in_used_memory):
        assert_all_close(gradient(), want)


def signalled(*numbers):
    """Each forward pass sends these signals to the main thread."""
    forward = Loop.forward

    def send_and_forward(*arguments):
        for number in numbers:
            signal.raise_signal(number)
        forward(*arguments)

    return mock.patch.object(Loop, "forward", send_and_forward)


@pytest.fixture
def handlers():
    """Ctrl-C's usual handler, which a background job lacks, on both signals."""
    numbers = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(number, signal.default_int_handler) for number in numbers]
    yield
    after = [*map(signal.signal, numbers, before)]
    assert after == [signal.default_int_handler] * 2


CALLS = {
    "fit": lambda model: model.fit(X, Y, shuffle=False, verbose=0),
    "evaluate": lambda model: model.evaluate(X, Y, verbose=0),
    "predict": lambda model: model.predict(X, verbose=0),
    "train_on_batch": lambda model: model.train_on_batch(X, Y),
    "call": lambda model: to_numpy(model(X)),
}


@on_jax
@pytest.mark.usefixtures("handlers")
@pytest.mark.parametrize(
    ("name", "number"), [*[(name, signal.SIGINT) for name in CALLS], ("fit", signal.SIGTERM)]
)
def test_an_interrupt_waits_for_the_step_and_loses_nothing(name, number):
    model, stock = make_model(), make_model(revert)
    for each in (model, stock):
        CALLS[name](each)
    with signalled(number), pytest.raises(KeyboardInterrupt):
        CALLS[name](model)
    CALLS[name](stock)
    for each in (model, stock):
        CALLS["fit"](each)
    assert_all_close(model.get_weights(), stock.get_weights())
    assert int(model.optimizer.iterations) == int(stock.optimizer.iterations)


@pytest.mark.usefixtures("handlers")
def test_a_second_interrupt_does_not_wait():
    from cyops.keras._signals import signals_held

    sent = []
    with pytest.raises(KeyboardInterrupt), signals_held():
        for count in range(3):
            sent.append(count)
            signal.raise_signal(signal.SIGINT)
    assert sent == [0, 1]


@on_jax
def test_another_thread_can_fit():
    with kernel_calls() as rows:
        thread = threading.Thread(target=CALLS["fit"], args=[make_model()])
        thread.start()
        thread.join()
    assert rows == [24]


@on_tensorflow
@pytest.mark.parametrize("place", ["plain", "branch", "function"])
def test_a_function_that_was_traced_before_is_not_saved(tmp_path, place):
    import tensorflow as tf

    model = make_model()

    def serve(x):
        if place == "branch":
            return tf.cond(tf.size(x) > 0, lambda: model(x), lambda: tf.zeros((0, 3)))
        return tf.function(lambda x: model(x))(x) if place == "function" else model(x)

    def save():
        signature = tf.function(serve).get_concrete_function(tf.TensorSpec((None, 6, 2)))
        tf.saved_model.save(model, str(tmp_path), signatures=signature)

    want = model.predict(X, verbose=0)
    with pytest.raises(ValueError, match=r"cyops\.keras\.revert"):
        save()
    revert(model)
    save()
    loaded = tf.saved_model.load(str(tmp_path))
    assert_all_close(to_numpy(loaded.signatures["serving_default"](tf.constant(X))), [want])


@on_tensorflow
@pytest.mark.parametrize("mapper", ["map_fn", "vectorized_map"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_gradients_through_a_map(mapper, is_traced):
    import tensorflow as tf

    model = make_model()

    def gradients(x):
        with tf.GradientTape() as tape:
            y = tf.sin(getattr(tf, mapper)(lambda item: model(item[None], training=True)[0], x))
        return tape.gradient(y, model.trainable_variables)

    got = to_numpy((tf.function(gradients) if is_traced else gradients)(tf.constant(X)))
    revert(model)
    with tf.GradientTape() as tape:
        y = tf.sin(model(X))
    assert_all_close(got, to_numpy(tape.gradient(y, model.trainable_variables)))


@pytest.mark.parametrize("change", [convert, revert])
def test_a_model_of_tf_keras_is_told_its_package(change):
    base = type("Model", (), {"__module__": "tf_keras.src.engine.training"})
    with pytest.raises(TypeError, match="got a Mine of tf_keras, which is Keras 2"):
        change(type("Mine", (base,), {})())
