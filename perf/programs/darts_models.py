"""darts' BlockRNNModel with two LSTMs and its RNNModel with two GRUs, on 32 made-up series.

darts builds its module inside `fit`, so `convert` needs a callback.
"""

import logging
import warnings
from collections.abc import Iterator
from typing import Any

import darts
import numpy as np
from darts.models import BlockRNNModel, RNNModel
from pytorch_lightning import Callback

from perf.contenders import Entry
from perf.programs import lines

VERSION = f"darts {darts.__version__}"
SERIES, PAST, FUTURE, WINDOWS = 32, 72, 24, 20


class Converter(Callback):
    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        lines.apply("convert", module)


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    name, task, units, _ = work.replace(",", "").split()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    series, time = np.indices((SERIES, PAST + FUTURE + WINDOWS - 1))
    values = np.sin(0.3 * time + series) + 0.1 * np.random.default_rng(0).normal(size=time.shape)
    data = [darts.TimeSeries.from_values(row.astype("f")) for row in values]
    if variant != "convert":
        lines.apply(variant, None)
    trainer = lines.QUIET_TRAINER | {"callbacks": [Converter()] if variant == "convert" else []}
    options = {"hidden_dim": int(units), "n_rnn_layers": 2, "n_epochs": 1, "random_state": 0}
    if name == "BlockRNNModel":
        model = BlockRNNModel(PAST, FUTURE, model="LSTM", pl_trainer_kwargs=trainer, **options)
    else:
        options["training_length"] = PAST + FUTURE - 1
        model = RNNModel(PAST, model="GRU", pl_trainer_kwargs=trainer, **options)

    def predict() -> list[Any]:
        return model.predict(FUTURE, data)

    def read(_: object) -> dict[str, np.ndarray]:
        return {"y": np.stack([forecast.values() for forecast in predict()])}

    if task == "predict":
        model.fit(data)
    call = predict if task == "predict" else lambda: model.fit(data, epochs=1)
    yield Entry(variant, call, read, tolerance=lines.tolerance(variant))
