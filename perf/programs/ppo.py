"""sb3-contrib's RecurrentPPO, set up as in the example. A call is a rollout and its ten epochs."""

from collections.abc import Iterator
from typing import Any

import sb3_contrib
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

from examples.recurrent_ppo import State, make_model
from perf.cases import Arrays
from perf.contenders import Entry
from perf.programs import lines

VERSION = f"sb3-contrib {sb3_contrib.__version__}"


class MaskedPolicy(RecurrentActorCriticPolicy):
    """What plain PyTorch can have: one padded call, which trusts the buffer's cuts."""

    @staticmethod
    def _process_sequence(
        features: torch.Tensor, lstm_states: State, episode_starts: torch.Tensor, lstm: Any
    ) -> tuple[torch.Tensor, State]:
        sequences = lstm_states[0].shape[1]
        kept = 1 - episode_starts.reshape(sequences, -1)[:, :1]
        x = features.reshape(sequences, -1, lstm.input_size).transpose(0, 1)
        y, state = lstm(x, (kept * lstm_states[0], kept * lstm_states[1]))
        return y.transpose(0, 1).flatten(0, 1), state


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    units, variant = int(case[0].split()[1]), case[1]
    policy = MaskedPolicy if variant == "one masked call" else "MlpLstmPolicy"
    model = make_model(
        *() if variant == "example" else (sb3_contrib.RecurrentPPO, policy), units=units
    )
    lines.apply(variant, model.policy)

    def read(_: Any) -> Arrays:
        """What the first 80 updates have made of the actor's recurrent weights."""
        return {"y": model.policy.lstm_actor.weight_hh_l0.detach().numpy()}

    frames = model.n_steps * model.n_envs
    yield Entry(variant, lambda: model.learn(frames, reset_num_timesteps=False), read)
