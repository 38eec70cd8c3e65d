"""Language models and the beam search. They are scalar, so this module is compiled once.

beam_search.pyi describes what Python may call.
"""

include "search/index.pyx"
