"""Balance CartPole without seeing its velocities, by sb3-contrib's RecurrentPPO on cyops.

    pip install matplotlib sb3-contrib
    python examples/recurrent_ppo.py

The library's policy calls its LSTMs once for each frame of a minibatch, in case an episode starts
there. This one calls them once for the whole minibatch, and skips its padding.
"""

import argparse
import time
from typing import Any

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.buffers import RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

import cyops.torch

PADDING = -1.0  # among the episode starts, which are otherwise 0 or 1
POSITIONS = [0, 2]  # of the cart and the pole, in an observation
State = tuple[Tensor, Tensor]


class OneCallPolicy(RecurrentActorCriticPolicy):
    """In place of "MlpLstmPolicy", with the same parameters and results."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        cyops.torch.convert(self)

    @staticmethod
    def _process_sequence(
        features: Tensor, lstm_states: State, episode_starts: Tensor, lstm: torch.nn.LSTM
    ) -> tuple[Tensor, State]:
        sequences = lstm_states[0].shape[1]
        starts = episode_starts.reshape(sequences, -1)
        if (starts[:, 1:] > 0).any():  # the buffer cuts at episode starts, but a caller need not
            loop = RecurrentActorCriticPolicy._process_sequence
            return loop(features, lstm_states, episode_starts.clamp(min=0), lstm)
        kept = 1 - starts[:, :1]
        state = kept * lstm_states[0], kept * lstm_states[1]
        lengths = (starts != PADDING).sum(1) if starts.shape[1] > 1 else None
        x = features.reshape(sequences, -1, lstm.input_size).transpose(0, 1)
        y, state = lstm(x, state, lengths=lengths)
        return y.transpose(0, 1).flatten(0, 1), state


class MarkingBuffer(RecurrentRolloutBuffer):
    """Marks the padding among the episode starts, as the policy is not given the mask."""

    def _get_samples(self, *arguments: Any, **options: Any) -> Any:
        samples = super()._get_samples(*arguments, **options)
        starts = samples.episode_starts.masked_fill(samples.mask == 0, PADDING)
        return samples._replace(episode_starts=starts)


class RaggedPPO(RecurrentPPO):
    """With `OneCallPolicy`, it spares the LSTMs the padding."""

    def _setup_model(self) -> None:
        super()._setup_model()
        if isinstance(self.policy, OneCallPolicy):
            self.rollout_buffer.__class__ = MarkingBuffer


def hide_velocities(env: gymnasium.Env) -> gymnasium.Env:
    whole = env.observation_space
    space = gymnasium.spaces.Box(whole.low[POSITIONS], whole.high[POSITIONS])
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[POSITIONS], space)


def make_model(
    algorithm: Any = RaggedPPO, policy: Any = OneCallPolicy, seed: int = 0, units: int = 256
) -> Any:
    """Eight environments, and the library's defaults: two LSTMs of 256 units, among others."""
    envs = make_vec_env("CartPole-v1", 8, seed, wrapper_class=hide_velocities)
    sizes = {"lstm_hidden_size": units}
    return algorithm(policy, VecNormalize(envs), seed=seed, device="cpu", policy_kwargs=sizes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--frames", type=int, default=70_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="reward.png", metavar="FILE")
    options = parser.parse_args()

    model, start = make_model(seed=options.seed), time.perf_counter()
    frames, rewards = [], []
    while model.num_timesteps < options.frames:
        model.learn(min(5120, options.frames - model.num_timesteps), reset_num_timesteps=False)
        frames.append(model.num_timesteps)
        rewards.append(np.mean([episode["r"] for episode in model.ep_info_buffer]))
        seconds = time.perf_counter() - start
        print(f"frame {frames[-1]:7}  reward {rewards[-1]:5.1f}  {seconds:5.1f} s", flush=True)

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(frames, rewards)
    axes.set(title="CartPole without velocities", xlabel="Frames", ylim=(0, 510))
    axes.set_ylabel("Mean reward of the last 100 episodes (at most 500)")
    figure.savefig(options.plot)
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
