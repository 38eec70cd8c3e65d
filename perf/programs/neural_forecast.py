"""neuralforecast's LSTM, with a horizon of 24 from 72 steps, on 64 made-up series."""

import logging
import warnings
from collections.abc import Iterator

import neuralforecast
import numpy as np
import pandas as pd
from neuralforecast.models import LSTM

from perf.contenders import Entry
from perf.programs import lines

VERSION = f"neuralforecast {neuralforecast.__version__}"
SERIES, LENGTH, UPDATES = 64, 400, 10


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    task, units = work.split(",")[0], int(work.split()[1])
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    series, time = np.indices((SERIES, LENGTH)).reshape(2, -1)
    value = np.sin(0.3 * time + series) + 0.1 * np.random.default_rng(0).normal(size=len(time))
    data = pd.DataFrame({"unique_id": series, "ds": time, "y": value})
    model = LSTM(24, 72, encoder_hidden_size=units, max_steps=UPDATES, **lines.QUIET_TRAINER)
    forecaster = neuralforecast.NeuralForecast([model], freq=1)
    lines.apply(variant, forecaster.models[0])

    def read(_: object) -> dict[str, np.ndarray]:
        return {"y": forecaster.predict()["LSTM"].to_numpy()}

    if task == "predict":
        forecaster.fit(data)
    call = forecaster.predict if task == "predict" else lambda: forecaster.fit(data)
    yield Entry(variant, call, read, tolerance=lines.tolerance(variant))
