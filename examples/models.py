"""A small classifier, and a version of it that leaks."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def dataset(length=512):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(length, 64, generator=generator)
    return TensorDataset(features, (features[:, 0] > 0).long())


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 256), nn.ReLU())
        self.head = nn.Linear(256, 2)

    def forward(self, x):
        return self.head(self.encoder(x))


class LeakyClassifier(Classifier):
    """Keeps its features for a plot."""

    def __init__(self):
        super().__init__()
        self.features = []

    def forward(self, x):
        features = self.encoder(x)
        self.features.append(features.detach())
        return self.head(features)
