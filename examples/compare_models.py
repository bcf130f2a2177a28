"""Models for `guardtrain compare`, such as: guardtrain compare examples/compare_models.py:cnn"""

import torch
from torch import nn


def cnn():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 8 * 8, 10),
    )
    return model, torch.randn(32, 3, 32, 32)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x):
        return torch.relu(self.body(x) + self.skip(x))


def resnet():
    """Every stride is 1 and nothing pools, so each activation keeps the image's full size."""
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        Residual(16, 16),
        Residual(16, 32),
        nn.Flatten(),
        nn.Linear(32 * 32 * 32, 10),
    )
    return model, torch.randn(8, 3, 32, 32)
