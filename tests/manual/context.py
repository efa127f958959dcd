"""What the manual's short Python examples take for granted. It matches their train.py."""

import torch

import stepkeep  # noqa: F401

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
loader = torch.utils.data.DataLoader(torch.randn(960, 8), batch_size=32, shuffle=True)


def train_one_step():
    optimizer.zero_grad()
    model(torch.randn(32, 8)).square().mean().backward()
    optimizer.step()


def validate():
    return model(torch.ones(8)).square().item()
