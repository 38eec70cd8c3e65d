"""Make the benchmark's language model and wav2vec2's outputs, from files in Debian's packages."""

import argparse
import re
import subprocess
import sys
import zlib
from collections.abc import Iterator
from importlib import import_module
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cyops
from perf.decoding.sphinx import write_arpa
from perf.worker import ROOT

Array = NDArray[Any]
Speech = Iterator[tuple[Array, str]]

FOLDER = ROOT / "build/speech"
MODEL = FOLDER / "en-us.arpa"
SETS = ("recorded", "synthetic")
SPHINX = FOLDER / "usr/share/pocketsphinx"
NOVELS = FOLDER / "usr/lib/R/site-library/janeaustenr/data/Rdata.rdb"
VOICES = ("awb", "rms", "slt", "kal16")
SENTENCES = 100


def example(name: str) -> Any:
    sys.path.append(str(ROOT / "examples"))
    return import_module(name)


def in_noise(audio: Array, decibels: float, rng: np.random.Generator) -> Array:
    return audio + rng.normal(0, audio.std() / 10 ** (decibels / 20), len(audio)).astype("f")


def recorded(rng: np.random.Generator) -> Speech:
    for decibels in (np.inf, 10, 5, 0):
        for listing in ("librivox/transcription", "cards/cards.transcription"):
            path = SPHINX / "test/data" / listing
            for text, name in re.findall(r"<s>(.*)</s> \((.*)\)", path.read_text()):
                audio = example("find_speech").read_wav(str(path.with_name(f"{name}.wav")))
                yield in_noise(audio, decibels, rng), text


def austen_sentences() -> list[str]:
    """Plain ones of 5 to 22 words. Each novel is a zlib stream of R's serialised lines."""
    data, lines = NOVELS.read_bytes(), []
    while data:
        stream = zlib.decompressobj()
        lines += re.findall(rb"\x00\x04\x00\x09\x00\x00\x00.([ -~]*)", stream.decompress(data[4:]))
        data = stream.unused_data
    sentences = re.split(r"(?<!Mr|rs|Dr|St)\. +", b" ".join(lines).decode())
    return [text for text in sentences if re.fullmatch(r"[A-Z][a-z]*(,? [a-z]+){4,21}", text)]


def synthetic(rng: np.random.Generator) -> Speech:
    for text in rng.choice(austen_sentences(), SENTENCES, replace=False):
        with NamedTemporaryFile(suffix=".wav") as file:
            voice = rng.choice(VOICES)
            subprocess.run(["flite", "-voice", voice, "-t", text, "-o", file.name], check=True)
            audio = example("find_speech").read_wav(file.name)
        yield in_noise(audio, rng.uniform(14, 26), rng), text.replace(",", "")


def main() -> None:
    argparse.ArgumentParser("python -m perf.decoding.data", description=__doc__).parse_args()
    if not (SPHINX.exists() and NOVELS.exists()):
        raise SystemExit(f"unpack the packages into {FOLDER} first: see docs/performance.md")
    write_arpa(SPHINX / "model/en-us/en-us.lm.bin", MODEL)
    model = example("transcribe").Wav2Vec2()
    names = sorted(model.vocab, key=model.vocab.get)
    tokens = ["" if name.startswith("<") else name for name in names]  # as the peers take them
    for speech in (recorded, synthetic):
        clips = [(model(audio), text.upper()) for audio, text in speech(np.random.default_rng(0))]
        logits, lod = cyops.pack([logits for logits, _ in clips])
        np.savez(
            FOLDER / speech.__name__,
            log_probs=cyops.log_softmax(logits),
            lengths=lod.lengths,
            tokens=tokens,
            transcripts=[text for _, text in clips],
        )


if __name__ == "__main__":
    main()
