"""A small model with all that a script can change. As a program, it scripts it into a file."""

import enum
import sys
from typing import NamedTuple

import torch
from torch import nn


class Phase(enum.Enum):
    EARLY = 0
    LATE = 1


class Span(NamedTuple):
    low: float
    high: float


class Average:
    def __init__(self):
        self.total = torch.zeros(1)
        self.count = 0

    def add(self, value: torch.Tensor) -> torch.Tensor:
        self.total = self.total + value.detach().mean(0)
        self.count += 1
        return self.total / self.count


def soften(x: torch.Tensor, until: Phase = Phase.LATE) -> torch.Tensor:
    for phase in Phase:
        x = x + 0.125 * phase.value * until.value
    return torch.tanh(x * 0.5 + 0.25) * torch.sigmoid(x)


def boost(module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    return output * 4.0


class Classifier(nn.Module):
    recent: list[torch.Tensor]
    span: Span

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 8, batch_first=True)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.25))
        self.again = nn.Linear(8, 8)
        self.again.weight = self.body[0].weight
        self.head = nn.Linear(8, 2)
        self.head.register_forward_hook(boost)
        self.phase = Phase.EARLY
        self.span = Span(0.0, 0.0)
        self.average = Average()
        self.recent = []

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.body(self.rnn(x)[0][:, -1])
        if self.training:
            x = x - self.average.add(x)
            self.recent.append(x.detach().std(0))
            self.recent = self.recent[-30:]
            self.span = Span(
                min(self.span.low, float(x.min())), max(self.span.high, float(x.max()))
            )
            if self.average.count == 10:
                self.phase = Phase.LATE
        if self.phase == Phase.LATE:
            x = x / torch.stack(self.recent).mean(0) + 1 / (self.span.high - self.span.low)
        return self.head(self.again(soften(x)))


def write(path):
    torch.manual_seed(0)
    torch.jit.script(Classifier()).save(path)


if __name__ == "__main__":
    write(sys.argv[1])
