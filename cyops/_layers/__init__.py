"""LSTM, GRU and RNN layers, and the ways to get their weights in and out."""
