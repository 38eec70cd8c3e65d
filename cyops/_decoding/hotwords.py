"""Hot phrases as an Aho-Corasick automaton over words, which the search steps through."""

from collections.abc import Iterable


def automaton(
    phrases: Iterable[list[str]],
) -> tuple[list[tuple[int, int, int]], list[tuple[int, bytes, int, int]]]:
    """The states and steps, as `Scorer` takes them. A state is some first words of a phrase."""
    whole = {tuple(words) for words in phrases}
    unfinished = {words[:length] for words in whole for length in range(len(words))}
    numbers = {words: n for n, words in enumerate(sorted(whole | unfinished | {()}))}
    states, steps = [(0, 0, 0)], []
    for words in list(numbers)[1:]:
        endings = [words[start:] for start in range(len(words) + 1)]  # the longest first
        fallback = next(numbers[ending] for ending in endings[1:] if ending in numbers)
        completed = sum(len(ending) for ending in endings if ending in whole)
        begun = next(len(ending) for ending in endings if ending in unfinished)
        states.append((fallback, completed, begun))
        steps.append((numbers[words[:-1]], words[-1].encode(), numbers[words], len(words) - 1))
    return states, steps
