"""LSTM, GRU and RNN: the modules, their operator, and the overrides of ATen's operators."""
