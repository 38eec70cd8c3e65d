"""The example's policy against the library's own, where that is installed."""

import sys

import pytest

pytest.importorskip("sb3_contrib")

import torch
from sb3_contrib import RecurrentPPO
from support.torch_models import assert_match


@pytest.fixture
def ppo(example):
    return example("recurrent_ppo")


def test_a_minibatch_has_the_librarys_results_and_gradients(ppo):
    ours, theirs = ppo.make_model(), ppo.make_model(RecurrentPPO, "MlpLstmPolicy")
    ours.n_epochs = 1
    ours.learn(1)
    theirs.policy.load_state_dict(ours.policy.state_dict())
    batch = next(ours.rollout_buffer.get(128))
    starts, kept = batch.episode_starts, batch.mask > 0
    assert (starts == 1).any() and torch.equal(starts == ppo.PADDING, ~kept) and not kept.all()

    def both_passes(policy, starts):
        inputs = batch.observations, batch.actions.long().flatten(), batch.lstm_states, starts
        results = [result[kept] for result in policy.evaluate_actions(*inputs)]
        return results, torch.autograd.grad(sum(map(torch.sum, results)), [*policy.parameters()])

    assert_match(both_passes(ours.policy, starts), both_passes(theirs.policy, starts.clamp(min=0)))
    starts = starts.clone()
    starts[kept.nonzero()[1::3]] = 1  # which the buffer never gives
    assert_match(both_passes(ours.policy, starts), both_passes(theirs.policy, starts.clamp(min=0)))


def test_it_shows_progress_and_plots(ppo, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ppo", "--frames", "1", "--plot", str(tmp_path / "r.png")])
    ppo.main()
    assert "frame    1024  reward" in capsys.readouterr().out
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
