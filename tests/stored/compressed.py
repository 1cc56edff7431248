"""The module of ``compressed1/fast.safetensors``. Never change it."""

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 6)
        self.body = nn.Sequential(nn.Conv1d(6, 16, 3, 2, 1), nn.BatchNorm1d(16), nn.ReLU())
        self.wide, self.head = nn.Linear(64, 40), nn.Linear(40, 3)

    def forward(self, tokens):
        x = self.body(self.embedding(tokens).transpose(1, 2))
        return self.head(torch.tanh(self.wide(x.flatten(1))))
