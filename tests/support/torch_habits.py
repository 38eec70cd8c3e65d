"""Small classes with the habits of libraries that build on torch.nn's recurrent modules."""

from abc import ABC, abstractmethod

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class PacksItself(ABC, torch.nn.RNNBase):
    """A mixin with its own meaning of `lengths`, and with a name that a module might use too."""

    @abstractmethod
    def gain(self): ...

    def forward(self, x, hx=None, lengths=None):
        y, state = self._forward(x, hx, lengths or [len(x)] * x.shape[1])
        return self.gain() * y, state

    def _forward(self, x, hx, lengths):
        y, state = super().forward(pack_padded_sequence(x, lengths, enforce_sorted=False), hx=hx)
        return pad_packed_sequence(y)[0], state


class MixedLSTM(PacksItself, torch.nn.LSTM):
    def gain(self):
        return self.hidden_size


class WithHead(torch.nn.GRU):
    """It has weights of its own, another constructor and a hook that refers back to it."""

    def __init__(self, size):
        super().__init__(size, size)
        self.head, self.scale = torch.nn.Linear(size, 2), torch.nn.Parameter(torch.ones(()))
        self.register_forward_hook(self.scaled)

    def scaled(self, module, inputs, result):
        return self.scale * result[0], result[1]

    def forward(self, x, hx=None):
        y, state = super().forward(x, hx)
        return self.head(y), state


class HalvesAWeight(torch.nn.GRU):
    """As weight dropout is often written."""

    def forward(self, x, hx=None):
        self._flat_weights[1] = self.weight_hh_l0 / 2
        return super().forward(x, hx)


class LooksAtWeights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.output = torch.nn.LSTM(4, 6, 2), torch.nn.Linear(6, 3)

    def forward(self, x):
        self.rnn.flatten_parameters()
        weight = next(self.parameters())
        shape = (self.rnn.num_layers, x.shape[1], self.rnn.hidden_size)
        assert self.rnn.weight_hh_l0.size(1) == self.rnn.all_weights[0][1].shape[1] == shape[2]
        h = weight.detach().new(*shape).zero_() + weight.data.new_zeros(shape)
        c = torch.zeros(shape, dtype=weight.dtype, device=weight.device).type_as(weight)
        return self.output(self.rnn(x.to(weight), (h, c))[0])


class NegatesItsState(torch.nn.GRU):
    """It overrides a method that torch.nn's own `forward` calls."""

    def permute_hidden(self, hx, permutation):
        return -super().permute_hidden(hx, permutation)
