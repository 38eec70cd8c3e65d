"""Any cell, as a small program that one kernel interprets. Nothing here imports a framework.

A `Builder` makes a `Program` of one step. `derivative` makes the program of its backward step,
`plan` turns either into instructions, and `run` takes those over a batch.
"""
