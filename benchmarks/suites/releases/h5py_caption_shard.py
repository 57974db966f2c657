"""Reads a batch of features and captions from an HDF5 shard and skips the rows with no caption.

Reading the fill value of a variable-length string dataset never frees the buffer that HDF5
allocates.
"""

import os
import tempfile

import h5py
import numpy as np

SOURCE = "https://github.com/h5py/h5py/pull/2960"
LEAKS = "h5py==3.15.1"
FIXED = None
NEEDS = ["numpy==2.4.6"]


def build():
    rng = np.random.default_rng(0)
    path = os.path.join(tempfile.mkdtemp(), "shard.h5")
    with h5py.File(path, "w") as out:
        out["features"] = rng.random((256, 128), dtype=np.float32)
        padding = b"<pad> " * 256
        text = out.create_dataset("captions", (256,), dtype=h5py.string_dtype(), fillvalue=padding)
        text[::2] = [f"a photo of object {i}" for i in range(128)]
    shard = h5py.File(path, "r")
    features, captions = shard["features"], shard["captions"]

    def step():
        start = int(rng.integers(0, 240))
        batch = features[start : start + 16]
        texts = captions[start : start + 16]
        labelled = np.array([text != captions.fillvalue for text in texts])  # culprit
        norms = np.linalg.norm(batch[labelled], axis=1)
        return float(norms.mean()), shard.mode

    return step
