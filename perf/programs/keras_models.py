"""Keras models on made-up data, in batches of 32. A process has one backend for all its work."""

import os
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import numpy as np

from perf.contenders import Entry

VERSION = f"Keras {version('keras')}"
BATCH, BATCHES, WORDS, STEPS = 32, 8, 5000, 200


def texts(rng: np.random.Generator) -> np.ndarray:
    """Half of each batch is padding, which is in front, as Keras has it by default."""
    words = rng.integers(1, WORDS, (BATCH * BATCHES, STEPS))
    return words * (np.arange(STEPS) >= rng.integers(0, STEPS, (len(words), 1)))


def make_model(name: str, units: int) -> Any:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    if name == "series":
        parts = [keras.Input([48, 8]), layers.LSTM(units)]
    else:
        recurrent = layers.GRU(units) if name == "GRU" else layers.Bidirectional(layers.LSTM(units))
        parts = [keras.Input([STEPS], dtype="int32"), layers.Embedding(WORDS, 128, mask_zero=True)]
        parts.append(recurrent)
    model = keras.Sequential([*parts, layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")
    return model


def tensorflow_batches(x: np.ndarray, y: np.ndarray) -> Any:
    """Keras's own pipeline for arrays ends only when its tuner next wakes, at doubling intervals.
    That would round an epoch's time up by as much as its length."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH).with_options(options)


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    backend, name, task, units, _ = work.replace(",", "").split()
    os.environ |= {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    warnings.simplefilter("ignore")
    import cyops.keras

    model, rng = make_model(name, int(units)), np.random.default_rng(0)
    x = (
        rng.normal(size=(8 * BATCH * BATCHES, 48, 8)).astype("f")
        if name == "series"
        else texts(rng)
    )
    y = rng.integers(0, 2, len(x)).astype("f")
    data = [tensorflow_batches(x, y)] if backend == "tensorflow" else [x, y]
    if variant == "convert":
        cyops.keras.convert(model)
    elif variant == "enable":
        cyops.enable()

    def fit() -> Any:
        return model.fit(*data, batch_size=BATCH, shuffle=False, verbose=0).history["loss"]

    def predict() -> Any:
        return model.predict(data[0], BATCH, verbose=0)

    yield Entry(variant, fit if task == "fit" else predict, lambda result: {"y": np.array(result)})
