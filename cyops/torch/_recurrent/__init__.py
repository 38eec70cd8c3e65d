"""LSTM, GRU and RNN: the modules, their operator, and frozen modules."""
