"""Train a cyops.torch module on several processes with DistributedDataParallel.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py

The task is made up, so there is nothing to download: give the sum of a sequence of numbers.
Each process takes its share of every batch, so any number of them trains the same model.
"""

import argparse

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pack_sequence

import cyops.torch

BATCH, HIDDEN = 64, 32


class Adder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = cyops.torch.LSTM(1, HIDDEN, num_layers=2)  # was torch.nn.LSTM
        self.output = torch.nn.Linear(HIDDEN, 1)

    def forward(self, sequences: list[Tensor]) -> Tensor:
        _, (h, _) = self.lstm(pack_sequence(sequences, enforce_sorted=False))
        return self.output(h[-1])


def train(steps: int) -> Adder:
    rank, processes = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    model = DistributedDataParallel(Adder())
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
    for step in range(1, steps + 1):
        batch = [torch.randn(length, 1) / 3 for length in torch.randint(2, 20, [BATCH]).tolist()]
        share = batch[rank::processes]
        errors = model(share) - torch.stack([sequence.sum(0) for sequence in share])
        loss = errors.square().sum() / BATCH
        optimiser.zero_grad()
        (loss * processes).backward()  # the processes' gradients are averaged
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 50 == 0 or step == steps:
            total = loss.detach()
            distributed.all_reduce(total)
            if rank == 0:
                print(f"step {step:4}  loss {total:.4f}", flush=True)
    return model.module


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--save", metavar="FILE", help="where to save the trained weights")
    options = parser.parse_args()

    distributed.init_process_group("gloo")
    # The DistributedDataParallel wrapper must be freed before the group. If it is the group's last
    # owner, PyTorch joins gloo's threads while it holds the GIL, which they may be waiting for.
    model = train(options.steps)
    if options.save and distributed.get_rank() == 0:
        torch.save(model.state_dict(), options.save)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
