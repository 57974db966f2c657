"""Sends a batch of documents through a small ONNX text model.

The binding keeps a reference to each item of a string input that is fed as a list.
"""

import numpy as np
import onnxruntime

SOURCE = "https://github.com/microsoft/onnxruntime/issues/22271"
LEAKS = "onnxruntime==1.19.2"
FIXED = "onnxruntime==1.21.0"
NEEDS = ["numpy==2.4.6"]


def field(number, value):
    if isinstance(value, int):
        return bytes([number << 3, value])
    return bytes([number << 3 | 2, len(value)]) + value


def identity_model():
    strings = field(2, field(1, field(1, 8)))
    node = field(1, b"text") + field(2, b"clean") + field(4, b"Identity")
    ends = field(11, field(1, b"text") + strings) + field(12, field(1, b"clean") + strings)
    return (
        field(1, 8)
        + field(7, field(1, node) + field(2, b"text_model") + ends)
        + field(8, field(2, 17))
    )


def build():
    rng = np.random.default_rng(0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        identity_model(), options, providers=["CPUExecutionProvider"]
    )

    def step():
        ids = rng.integers(0, 30000, (32, 100))
        documents = [" ".join(map(str, row)) for row in ids.tolist()]
        name = session.get_inputs()[0].name
        (clean,) = session.run(None, {name: documents})  # culprit
        lengths = np.fromiter(map(len, clean), np.int64)
        return float(np.median(lengths))

    return step
