# What serves the whole process, and so is compiled once: memory, threads and tensors.
#
# Offers: everything, through host.pxd.
# May use: base, for its declarations of the system.

include "memory.pyx"
include "results.pyx"
include "lengths.pyx"
include "tensors.pyx"
include "team.pyx"
include "waiting.pyx"
