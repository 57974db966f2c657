"""Fits a linear probe on a fresh batch of embeddings and scores it.

For regression, liblinear does not free its copy of the problem's three per-sample arrays.
"""

import numpy as np
from sklearn.metrics import mean_absolute_error
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVR

SOURCE = "https://github.com/scikit-learn/scikit-learn/pull/34256"
LEAKS = "scikit-learn==1.7.2"
FIXED = "scikit-learn==1.9.1"
NEEDS = ["numpy==2.4.6"]


def build():
    rng = np.random.default_rng(0)
    direction = rng.standard_normal(6)

    def step():
        embeddings = normalize(rng.standard_normal((800, 6)))
        targets = embeddings @ direction + rng.normal(0, 0.1, 800)
        probe = LinearSVR(loss="squared_epsilon_insensitive", dual=False, tol=1e-2)
        predicted = probe.fit(embeddings, targets).predict(embeddings)  # culprit
        error = mean_absolute_error(targets, predicted)
        return float(np.round(error, 4))

    return step
