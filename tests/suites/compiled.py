"""Prints the size of each graph that torch.compile makes: compiled.py [train]."""

import sys

import torch
from torch import nn


def backend(graph, _):
    print(len(graph.graph.nodes))
    return graph.forward


def layer(number):
    """Each has code of its own. There are more of them than one function may have graphs."""
    forward = eval(f"lambda self, x: (x + {number}).tanh()")
    return type(f"Layer{number}", (nn.Module,), {"forward": forward})()


class Net(nn.Sequential):
    def forward(self, x):
        for part in self:
            if (x := part(x)).isnan().any():  # a graph break inside a loop
                raise ValueError
        return x


weight = nn.Parameter(torch.ones(8))
optimizer = torch.optim.SGD([weight], lr=0.01)


@torch.compile(backend=backend)
def train_step(x):
    loss = (x.sin() * weight).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return (2 * loss).detach()


step = train_step if sys.argv[1:] else torch.compile(Net(*map(layer, range(12))), backend=backend)
for _ in range(300):
    step(torch.ones(8))
