"""Transcribes a 16 kHz WAV file with wav2vec2, prints each word's time and plots the words.

    pip install matplotlib safetensors torch transformers
    python examples/transcribe.py talk.wav --lm english.arpa --hotwords Dashwood "ill disposed"
    python examples/transcribe.py talk.wav --text "he was not an ill disposed young man"

The model is Meta's facebook/wav2vec2-base-960h, under the Apache 2.0 licence; the first run
downloads its 380 MB. It writes English in capitals, and so must the language model. It hears the
whole file at once, so give it no more than a few minutes.
"""

from argparse import ArgumentParser, RawTextHelpFormatter

import numpy as np
from find_speech import RATE, read_wav
from matplotlib.figure import Figure
from numpy.typing import NDArray

import cyops

Array = NDArray[np.float32]

MODEL = "facebook/wav2vec2-base-960h"
ROW_SECONDS = 0.02
WINDOW = 400  # samples that the first row needs
LINE_SECONDS = 8  # of the plot


class Wav2Vec2:
    def __init__(self) -> None:
        from transformers import AutoModelForCTC, AutoProcessor

        self.processor = AutoProcessor.from_pretrained(MODEL)
        self.model = AutoModelForCTC.from_pretrained(MODEL).requires_grad_(False)
        self.vocab = self.processor.tokenizer.get_vocab()

    def __call__(self, audio: Array) -> Array:
        """The logits, (rows, classes)."""
        audio = np.pad(audio, (0, max(0, WINDOW - len(audio))))
        inputs = self.processor(audio, sampling_rate=RATE, return_tensors="pt")
        return self.model(inputs.input_values).logits[0].numpy()


def plot(audio: Array, words: list[cyops.CTCWord]) -> Figure:
    firsts = range(0, len(audio), LINE_SECONDS * RATE)
    figure = Figure(figsize=(12, 0.6 + 2.2 * len(firsts)), layout="constrained")
    figure.suptitle("Words found by wav2vec2; the darker a word's shade, the surer")
    figure.supxlabel("Seconds")
    height = max(np.abs(audio).max(), 1e-3)
    lines = figure.subplots(len(firsts), squeeze=False)[:, 0]
    for axes, first in zip(lines, firsts, strict=True):
        part, left = audio[first : first + LINE_SECONDS * RATE], first / RATE
        right = left + min(LINE_SECONDS, len(audio) / RATE)
        axes.plot(left + np.arange(len(part)) / RATE, part, color="0.25", linewidth=0.3)
        axes.set(xlim=(left, right), ylim=(-1.1 * height, 2.4 * height), yticks=[])
        for index, word in enumerate(words):
            start, stop = word.start * ROW_SECONDS, word.stop * ROW_SECONDS
            if start < right and stop > left:
                axes.axvspan(start, stop, alpha=0.35 * word.confidence, linewidth=0, zorder=0)
            if left <= (start + stop) / 2 < right:
                level = (1.2 + 0.4 * (index % 3)) * height  # neighbours do not collide
                axes.text((start + stop) / 2, level, word.text, ha="center", fontsize=9)
    return figure


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("wav", help="a PCM WAV file at 16 kHz")
    parser.add_argument("--text", help="a transcript without punctuation, to find its words' times")
    parser.add_argument("--lm", help="a language model's ARPA file")
    parser.add_argument("--hotwords", nargs="+", default=[], help="words or phrases to favour")
    parser.add_argument("--plot", default="words.png", help="the picture to write (words.png)")
    arguments = parser.parse_args()
    try:
        audio, model = read_wav(arguments.wav), Wav2Vec2()
        lm = cyops.NGramModel(arguments.lm) if arguments.lm else None
        decoder = cyops.CTCDecoder.from_vocab(model.vocab, lm=lm, hotwords=arguments.hotwords)
        logits, text = model(audio), arguments.text
        best = decoder.align(logits, None, [text])[0] if text else decoder(logits)[0][0]
        print(best.text or "no words")
        for word, start, stop, confidence in best.words:
            times = f"{start * ROW_SECONDS:6.2f} to {stop * ROW_SECONDS:6.2f} s"
            print(f"{times}  {confidence:4.0%}  {word}")
        plot(audio, best.words).savefig(arguments.plot)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
