"""A flair tagger with two character models, on 32 made-up sentences."""

import logging
import string
import warnings
from collections.abc import Iterator

import flair
import numpy as np
import torch
from flair.data import Dictionary, Sentence
from flair.embeddings import FlairEmbeddings, StackedEmbeddings
from flair.models import LanguageModel, SequenceTagger

from perf.cases import Arrays
from perf.contenders import Entry
from perf.programs import lines

VERSION = f"flair {flair.__version__}"


def dictionary(items: list[str], unknown: bool) -> Dictionary:
    found = Dictionary(add_unk=unknown)
    for item in items:
        found.add_item(item)
    return found


def make_tagger(units: int) -> SequenceTagger:
    torch.manual_seed(0)
    letters = dictionary(list(string.printable), unknown=True)
    models = [LanguageModel(letters, way, units, 1, has_decoder=False) for way in (True, False)]
    tags = ["O"] + [f"{place}-{kind}" for kind in ("PER", "LOC", "ORG", "MISC") for place in "BIES"]
    embeddings = StackedEmbeddings([FlairEmbeddings(model) for model in models])
    return SequenceTagger(embeddings, dictionary(tags, unknown=False), "ner").eval()


def texts() -> list[str]:
    """32 made-up sentences of 5 to 35 words."""
    rng, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    return [
        " ".join("".join(rng.choice(letters, size)) for size in rng.integers(2, 8, count))
        for count in rng.integers(5, 36, 32)
    ]


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tagger, inputs = make_tagger(int(work.split()[-2])), texts()
    lines.apply(variant, tagger)
    if variant == "PyTorch's int8":  # of all that flair lets it have, which is its best case
        parts = {torch.nn.LSTM, "embedding2nn"}
        torch.ao.quantization.quantize_dynamic(tagger, parts, inplace=True)
    batch = int(work.split()[0])
    inputs = inputs if batch == 32 else inputs[:8]

    def predict() -> None:
        tagger.predict([Sentence(text) for text in inputs], mini_batch_size=batch)

    def read(_: None) -> Arrays:
        """The tags' scores, as with random weights rounding would decide between the tags."""
        scores = []
        hook = tagger.linear.register_forward_hook(lambda _, __, y: scores.append(y.flatten()))
        with hook:
            predict()
        return {"y": torch.cat(scores).numpy()}

    yield Entry(variant, predict, read, tolerance=lines.tolerance(variant))
