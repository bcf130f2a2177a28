"""Real architectures at small sizes. Each function gives a LightningModule, a batch, and what one compiles by hand."""

import lightning.pytorch as L
import torch
import torch.nn.functional as F
from torch import nn


class Supervised(L.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, *batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def classify(net, inputs, labels):
    return F.cross_entropy(net(inputs), labels)


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    batch = (torch.randn(4, 3, 32, 32), torch.randint(10, (4,)))
    return Supervised(ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10), classify), batch, ["net"]


def vit():
    from torchvision.models import VisionTransformer

    net = VisionTransformer(32, 4, num_layers=2, num_heads=4, hidden_dim=64, mlp_dim=128, num_classes=10)
    return Supervised(net, classify), (torch.randn(16, 3, 32, 32), torch.randint(10, (16,))), ["net"]


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=1000, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    model = Supervised(GPT2LMHeadModel(config), lambda net, tokens: net(input_ids=tokens, labels=tokens).loss)
    return model, (torch.randint(1000, (8, 64)),), ["net"]


def tft():
    import numpy as np
    import pandas as pd
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    times = np.tile(np.arange(60), 4)
    frame = pd.DataFrame({"time": times, "series": np.repeat(list("abcd"), 60), "value": np.sin(times / 5) + 2})
    data = TimeSeriesDataSet(
        frame,
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=24,
        max_prediction_length=6,
        static_categoricals=["series"],
        time_varying_unknown_reals=["value"],
        add_relative_time_idx=True,
    )
    model = TemporalFusionTransformer.from_dataset(data, hidden_size=16, log_interval=-1, optimizer="adam")
    return model, next(iter(data.to_dataloader(train=False, batch_size=32))), ["forward"]


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(
            *(nn.ConvTranspose2d(32, 64, 4), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh()),
        )
        self.critic = nn.Sequential(
            *(nn.Conv2d(3, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(32, 64, 4, 2, 1), nn.BatchNorm2d(64), nn.LeakyReLU(0.2)),
            nn.Conv2d(64, 1, 4),
        )

    def training_step(self, batch, batch_idx):
        fake = self.generator(torch.randn(len(batch[0]), 32, 1, 1))
        for_generator, for_critic = self.optimizers()
        self.descend(for_critic, F.softplus(-self.critic(batch[0])) + F.softplus(self.critic(fake.detach())))
        self.descend(for_generator, F.softplus(-self.critic(fake)))

    def descend(self, optimizer, losses):
        optimizer.zero_grad()
        self.manual_backward(losses.mean())
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), lr=2e-4) for each in (self.generator, self.critic)]


def gan():
    return Gan(), (torch.randn(32, 3, 16, 16),), ["generator", "critic"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 64), nn.Linear(64, 1000)
        self.lstm, self.norm = nn.LSTM(64, 64, num_layers=2, batch_first=True), nn.LayerNorm(64)

    def forward(self, tokens):
        return self.head(self.norm(self.lstm(self.embed(tokens))[0])).flatten(0, 1)


def lstm():
    tokens = torch.randint(1000, (16, 32))
    return Supervised(Recurrent(), classify), (tokens, tokens.roll(-1).flatten()), ["net"]


class Unrolled(nn.Module):
    """Dynamo leaves a model with an `nn.LSTM` in eager, but compiles a loop over a cell."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(1000, 128), nn.GRUCell(128, 128), nn.Linear(128, 1000)

    def forward(self, tokens):
        states = [None]
        for each in self.embed(tokens).unbind(1):
            states.append(self.cell(each, states[-1]))
        return self.head(torch.stack(states[1:], 1)).flatten(0, 1)


def gru():
    tokens = torch.randint(1000, (64, 8))
    return Supervised(Unrolled(), classify), (tokens, tokens.roll(-1).flatten()), ["net"]


ARCHITECTURES = {each.__name__: each for each in (resnet, vit, gpt2, tft, gan, gru, lstm)}
