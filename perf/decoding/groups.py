"""Race the beam search and the ARPA reader against their peers, and time alignment. One thread."""

import argparse
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import numpy as np

import cyops
from perf.decoding.closed_models import some_words, write_closed_model
from perf.decoding.data import FOLDER, MODEL, SETS, Array, example
from perf.decoding.decoders import DECODERS, DELIMITER, WIDE_FLASHLIGHT, timed_texts
from perf.report import markdown
from perf.worker import time_slice

Lines = Iterator[dict[str, str]]

ROUNDS = 5
SLOW = 8  # a decoder that takes this many times as long as cyops runs only once
HOUR = 180_000  # rows


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def cost(call: Callable[[], Any]) -> tuple[float, float]:
    """CPU seconds, and the megabytes by which resident memory rose at its peak."""

    def peak() -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before, start = peak(), process_time()
    call()
    return process_time() - start, (peak() - before) / 1e6


def word_errors(texts: list[str], transcripts: list[str]) -> int:
    distance = example("spelling_to_phones").edit_distance
    return sum(distance(a.split(), b.split()) for a, b in zip(texts, transcripts, strict=True))


def search(folder: Path) -> Lines:
    """Beam search"""
    names = [name for name, (package, _) in DECODERS.items() if find_spec(package)]
    names = [name for name in names if name != WIDE_FLASHLIGHT]
    with ExitStack() as stack:
        pools = {DECODERS[name][0]: stack.enter_context(own_process()) for name in names}
        for speech, beam in product(SETS, (10, 100)):
            path = folder / f"{speech}.npz"
            transcripts = np.load(path)["transcripts"].tolist()
            times: dict[str, list[float]] = {name: [] for name in names}
            texts = {}
            for round_number, name in product(range(ROUNDS), names):
                if round_number == 0 or times[name][0] < SLOW * times["cyops"][0]:
                    job = pools[DECODERS[name][0]].submit(timed_texts, name, MODEL, path, beam)
                    seconds, texts[name] = job.result()
                    times[name].append(seconds)
            for name in names:
                ratios = (a / b for a, b in zip(times[name], times["cyops"], strict=False))
                yield {
                    "speech": f"{speech} ({len(' '.join(transcripts).split())} words)",
                    "beam": str(beam),
                    "decoder": name,
                    "time": f"{1e3 * median(times[name]):.1f} ms",
                    "over cyops's": f"{median(ratios):.2f}",
                    "word errors": str(word_errors(texts[name], transcripts)),
                }


def closed(folder: Path) -> Lines:
    """Beam search with closed models of the transcripts, at a beam of 100"""
    names = ["cyops", WIDE_FLASHLIGHT] if find_spec("flashlight") else ["cyops"]
    for speech, share in product(SETS, (0, 0.1)):
        path = folder / f"{speech}.npz"
        transcripts = np.load(path)["transcripts"].tolist()
        with TemporaryDirectory() as scratch, own_process() as pool:
            model = Path(scratch, "closed.arpa")
            write_closed_model(model, transcripts, some_words(transcripts, share))
            for name in names:
                seconds, texts = pool.submit(timed_texts, name, model, path, 100).result()
                yield {
                    "speech": speech,
                    "spoken words left out": f"{share:.0%}",
                    "decoder": name,
                    "time": f"{1e3 * seconds:.0f} ms",
                    "word errors": str(word_errors(texts, transcripts)),
                }


def loading_cost(package: str, class_name: str) -> tuple[float, float]:
    load = getattr(import_module(package), class_name)
    return cost(lambda: load(str(MODEL)))


def loading(folder: Path) -> Lines:
    """Loading the trigram model's ARPA file"""
    readers = [pair for pair in [("cyops", "NGramModel"), ("kenlm", "Model")] if find_spec(pair[0])]
    costs: dict[str, list[tuple[float, float]]] = {package: [] for package, _ in readers}
    for _, reader in product(range(ROUNDS), readers):
        with own_process() as pool:
            costs[reader[0]].append(pool.submit(loading_cost, *reader).result())
    for package, pairs in costs.items():
        seconds, megabytes = np.median(pairs, axis=0)
        yield {"reader": package, "time": f"{seconds:.2f} s", "memory": f"{megabytes:.0f} MB"}


def random_batch(batch: int, rows: int, labels: int, classes: int) -> tuple[Array, ...]:
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((batch * rows, classes), np.float32)
    chosen = rng.integers(1, classes, batch * labels)
    return logits, np.full(batch, rows), chosen, np.full(batch, labels)


def alignment(folder: Path) -> Lines:
    """`ctc_align` against `ctc_loss`"""
    with np.load(folder / "synthetic.npz") as file:
        speech = file["log_probs"], file["lengths"]
    labels, label_lod = cyops.ctc_greedy_decode(*speech)
    cases = {"the synthetic speech": (*speech, labels, label_lod.lengths)}
    for sizes in [(64, 25, 7, 97), (32, 500, 100, 29), (16, 200, 40, 8000), (1, 15000, 4200, 32)]:
        cases["{} x {} rows, {} labels, {} classes".format(*sizes)] = random_batch(*sizes)
    for title, arguments in cases.items():
        times = np.array(
            [
                time_slice(lambda f=function, a=arguments: f(*a), 0.025)
                for _, function in product(range(ROUNDS), (cyops.ctc_align, cyops.ctc_loss))
            ]
        ).reshape(ROUNDS, 2)
        yield {
            "input": title,
            "time": f"{1e3 * np.median(times[:, 0]):.2f} ms",
            "over the loss's": f"{np.median(times[:, 0] / times[:, 1]):.2f}",
        }


def hour(folder: Path) -> Lines:
    """An hour of speech: 180,000 rows"""
    arguments = random_batch(1, HOUR, 50_000, 32)
    seconds, megabytes = cost(lambda: cyops.ctc_align(*arguments))
    yield {"what": "aligning 50,000 labels", "result": f"{seconds:.1f} s, {megabytes:.0f} MB"}

    with np.load(folder / "synthetic.npz") as file:
        x, tokens = file["log_probs"], file["tokens"]
    lm = cyops.NGramModel(MODEL)
    stream = cyops.CTCDecoder(tokens, word_delimiter=DELIMITER, lm=lm).stream()
    stream.push(x)  # brings the model into the cache
    stream.flush()
    pushes = np.array_split(x, len(x) // 50)

    def timed_push(rows: Array) -> float:
        start = process_time()
        stream.push(rows)
        return process_time() - start

    laps = [  # an empty push only builds the result
        np.mean([(timed_push(rows), timed_push(x[:0])) for rows in pushes], axis=0)
        for _ in range(-(-HOUR // len(x)))
    ]
    for title, (whole, result) in [("first", laps[0]), ("last", laps[-1])]:
        yield {
            "what": f"a push of a second in the {title} {len(x) / 3000:.0f} minutes",
            "result": f"{1e3 * (whole - result):.2f} ms, and {1e3 * result:.2f} ms for its result",
        }


def main() -> None:
    groups = {group.__name__: group for group in (search, closed, loading, alignment, hour)}
    parser = argparse.ArgumentParser("python -m perf.decoding", description=__doc__)
    parser.add_argument("-g", "--groups", nargs="+", choices=groups, default=groups)
    parser.add_argument("--speech", type=Path, default=FOLDER, help="a folder of other outputs")
    options = parser.parse_args()
    if not (MODEL.exists() and (options.speech / "synthetic.npz").exists()):
        parser.error("run python -m perf.decoding.data first: see docs/performance.md")
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # virtual cores may differ in speed
    cyops.set_num_threads(1)
    for name in options.groups:
        table = markdown(list(groups[name](options.speech)))
        print(f"### {groups[name].__doc__}\n\n{table}\n", flush=True)
