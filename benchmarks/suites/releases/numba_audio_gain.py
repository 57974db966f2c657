"""Levels a batch of audio clips with a compiled kernel and drops the silent one.

When a nested compiled call raises, the caller never releases its reference to the array argument.
"""

import numba
import numpy as np

SOURCE = "https://github.com/numba/numba/issues/10783"
LEAKS = "numba==0.66.0"
FIXED = None
NEEDS = ["numpy==2.4.6"]


@numba.njit
def gain_for(peak):
    if peak < 1e-6:
        raise ValueError("silent clip")
    return 0.9 / peak


@numba.njit
def level(clip, peak):
    gain = gain_for(peak)
    for i in range(len(clip)):
        clip[i] *= gain


def build():
    rng = np.random.default_rng(0)
    window = np.hanning(8000).astype(np.float32)
    level(window.copy(), 1.0)

    def step():
        energies = []
        for volume in rng.permutation([0.0, 0.2, 0.5, 0.8]).tolist():
            clip = rng.standard_normal(8000, dtype=np.float32) * volume
            peak = float(np.abs(clip).max())
            try:
                level(clip, peak)  # culprit
            except ValueError:
                continue
            energies.append(np.abs(np.fft.rfft(clip * window)).mean())
        return float(np.mean(energies))

    return step
