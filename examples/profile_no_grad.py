"""See what torch.no_grad() saves on one line: python examples/profile_no_grad.py"""

import numpy as np
import torch
from torch import nn

from guardtrain import profile_lines


@profile_lines
def evaluate(model, batch):
    with_graph = model(batch)
    with torch.no_grad():
        without_graph = model(batch)
    table = np.ones((8192, 1024))
    return with_graph, without_graph, table


if __name__ == "__main__":
    layers = [layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Tanh())]
    evaluate(nn.Sequential(*layers), torch.randn(4096, 256))
