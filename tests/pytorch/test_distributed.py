"""DistributedDataParallel and FSDP, on gloo processes at the loopback address."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from support.torch_models import assert_match, modules, random_input, wavy_loss
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

EXAMPLE = Path(__file__).parents[2] / "examples" / "distributed.py"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def train(processes, steps, path):
    """Runs the example with the variables that torchrun would set, and returns its weights."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "WORLD_SIZE": str(processes),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, EXAMPLE, "--steps", str(steps), "--save", path]
    workers = [
        subprocess.Popen(command, env=environment | {"RANK": str(rank)})
        for rank in range(processes)
    ]
    try:
        assert [worker.wait(timeout=120) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
    return torch.load(path)


@pytest.mark.slow
def test_two_processes_train_the_model_that_one_trains(tmp_path):
    alone, together = (train(processes, 5, tmp_path / f"{processes}.pt") for processes in (1, 2))
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-6)
    torch.manual_seed(0)
    for name, initial in torch.nn.LSTM(1, 32, num_layers=2).state_dict().items():
        assert (together[f"lstm.{name}"] - initial).abs().max() > 1e-4


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_fully_shard_trains_the_model_that_pytorch_trains(mesh):
    ours, theirs = modules("gru")
    fully_shard(ours, mesh=mesh, reshard_after_forward=True)
    x, _ = random_input(theirs)
    for module in (ours, theirs):
        optimiser = torch.optim.SGD(module.parameters(), lr=0.01)
        for _ in range(3):
            optimiser.zero_grad()
            wavy_loss(module(x)).backward()
            optimiser.step()
    assert_match([weight.full_tensor() for weight in ours.parameters()], [*theirs.parameters()])
