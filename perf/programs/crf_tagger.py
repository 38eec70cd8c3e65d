"""A BiLSTM with pytorch-crf's layer, on 32 made-up sentences of about 20 words."""

from collections.abc import Iterator
from importlib.metadata import version

import torch
import torchcrf
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cyops
from perf.cases import Arrays
from perf.contenders import Entry
from perf.programs import lines

VERSION = f"pytorch-crf {version('pytorch-crf')}"
WORDS, SENTENCES = 5000, 32


class Tagger(torch.nn.Module):
    def __init__(self, tags: int, units: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(WORDS, 100)
        self.lstm = torch.nn.LSTM(100, units, batch_first=True, bidirectional=True)
        self.head, self.crf = torch.nn.Linear(2 * units, tags), torchcrf.CRF(tags, batch_first=True)

    def forward(self, words: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        x = pack_padded_sequence(self.embedding(words), lengths, True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(x)[0], batch_first=True)[0])


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    task, tags = work.split(",")[0], int(work.split()[1])
    torch.manual_seed(0)
    model = Tagger(tags, int(work.split()[3]))
    lines.apply(variant, model)
    optimiser = torch.optim.SGD(model.parameters(), 1e-4)
    lengths = torch.randint(5, 36, (SENTENCES,))
    mask = torch.arange(lengths.max()) < lengths[:, None]
    words, truth = torch.randint(WORDS, mask.shape), torch.randint(tags, mask.shape)

    def train() -> None:
        optimiser.zero_grad()
        (-model.crf(model(words, lengths), truth, mask, "mean")).backward()
        optimiser.step()

    @torch.inference_mode()
    def decode() -> list[list[int]]:
        return model.crf.decode(model(words, lengths), mask)

    def read_gradients(_: None) -> Arrays:
        return {name: weight.grad.numpy() for name, weight in model.named_parameters()}

    if task == "train":
        yield Entry(variant, train, read_gradients)
    else:
        yield Entry(variant, decode, lambda paths: {"y": cyops.pack(paths)[0]})
