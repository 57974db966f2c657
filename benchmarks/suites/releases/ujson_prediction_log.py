"""Writes one JSON log record for a batch of translations.

The encoder never releases a non-ASCII string that the default function returns.
"""

import zlib

import numpy as np
import ujson

SOURCE = "https://github.com/ultrajson/ultrajson/issues/631"
LEAKS = "ujson==5.9.0"
FIXED = "ujson==5.12.1"
NEEDS = []


class Translation:
    def __init__(self, words):
        self.words = words

    def __str__(self):
        return " ".join(self.words)


def build():
    rng = np.random.default_rng(0)
    vocabulary = np.array(
        ["größer", "Straße", "während", "natürlich", "Gebäude", "zurück", "Übung", "schön"]
    )

    def step():
        logits = rng.standard_normal((8, 300, len(vocabulary)), dtype=np.float32)
        outputs = [Translation(words) for words in vocabulary[logits.argmax(-1)].tolist()]
        record = {"outputs": outputs, "scores": logits.max(-1).mean(-1).tolist()}
        line = ujson.dumps(record, default=str).encode()  # culprit
        packed = zlib.compress(line, 1)
        return len(packed), len(ujson.loads(line)["outputs"])

    return step
