"""Trace one training step of a residual block: python examples/trace_block.py"""

import torch
from torch import nn

from guardtrain import trace


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(100, elementwise_affine=False)
        self.fc = nn.Sequential(
            nn.Linear(100, 128, bias=False),
            nn.ReLU(),
            nn.Linear(128, 256, bias=False),
            nn.Dropout(0.5),
            nn.Linear(256, 100, bias=False),
        )

    def forward(self, x):
        return x + self.fc(self.norm(x))


def main():
    model, inputs = Block(), torch.randn(1, 100)
    optimizer = torch.optim.Adam(model.parameters())
    with trace(model) as traced:
        model(inputs).sum().backward()
        optimizer.step()
    print(traced.table(by="module"), traced.summary(), sep="\n\n")


if __name__ == "__main__":
    main()
