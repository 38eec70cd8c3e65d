"""pytorch-forecasting's DeepAR, with two LSTM layers, on 64 made-up series."""

import logging
import warnings
from collections.abc import Iterator

import lightning
import numpy as np
import pandas as pd
import pytorch_forecasting
import torch
from pytorch_forecasting import DeepAR, TimeSeriesDataSet

from perf.cases import Arrays
from perf.contenders import Entry
from perf.programs import lines

VERSION = f"pytorch-forecasting {pytorch_forecasting.__version__}"
SERIES, PAST, FUTURE, WINDOWS, SAMPLES = 64, 60, 20, 10, 100


def dataset(predict: bool) -> TimeSeriesDataSet:
    rng, steps = np.random.default_rng(0), PAST + FUTURE + WINDOWS - 1
    series, time = np.indices((SERIES, steps)).reshape(2, -1)
    value = np.sin(0.3 * time + series) + 0.1 * rng.normal(size=len(time))
    return TimeSeriesDataSet(
        pd.DataFrame({"series": series, "time": time, "value": value}),
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=PAST,
        max_prediction_length=FUTURE,
        time_varying_unknown_reals=["value"],
        predict_mode=predict,
    )


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    (work, units, _), variant = case[0].replace(",", "").split(), case[1]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    data = dataset(predict=work == "predict")
    loader = data.to_dataloader(train=work == "fit", batch_size=SERIES)
    model = DeepAR.from_dataset(data, hidden_size=int(units), rnn_layers=2, dropout=0.1)
    lines.apply(variant, model, subclasses=True)

    def predict() -> torch.Tensor:
        torch.manual_seed(0)
        return model.predict(
            loader, mode="samples", n_samples=SAMPLES, trainer_kwargs={**lines.QUIET_TRAINER}
        )

    def fit() -> torch.Tensor:
        torch.manual_seed(0)
        trainer = lightning.Trainer(max_epochs=1, **lines.QUIET_TRAINER)
        trainer.fit(model, loader)
        return trainer.callback_metrics["train_loss_epoch"].reshape(1)

    def read(result: torch.Tensor) -> Arrays:
        return {"y": result.numpy()}

    tolerance = lines.tolerance(variant)
    yield Entry(variant, predict if work == "predict" else fit, read, tolerance=tolerance)
