"""A training step of one Mamba block. Its sizes are batch, steps and inner channels."""

from collections.abc import Iterator
from importlib.metadata import version

import torch
from mambapy import mamba
from transformers import MambaConfig
from transformers.models.mamba.modeling_mamba import MambaMixer

import cyops.torch
from perf.cases import Arrays
from perf.contenders import Entry

VERSION = f"mambapy {version('mambapy')}, transformers {version('transformers')}"


def block(variant: str, features: int) -> torch.nn.Module:
    if variant == "cyops":
        return cyops.torch.Mamba(features)
    if variant == "mambapy":
        return mamba.MambaBlock(mamba.MambaConfig(features, 1))
    config = MambaConfig(hidden_size=features, use_mambapy=variant.endswith("pscan"))
    return MambaMixer(config, 0)


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    batch, steps, channels = map(int, work.split("x"))
    model = block(variant, channels // 2)
    torch.manual_seed(0)
    model.load_state_dict(cyops.torch.Mamba(channels // 2).state_dict())
    optimiser = torch.optim.SGD(model.parameters(), 1e-4)
    x, target = torch.randn(2, batch, steps, channels // 2)
    x.requires_grad_()  # as inside a model

    def train() -> None:
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(x), target).backward()
        optimiser.step()

    def read_gradients(_: None) -> Arrays:
        return {name: weight.grad.numpy() for name, weight in model.named_parameters()}

    yield Entry(variant, train, read_gradients)
