"""Trains a torch.export module. Stop it at any time, and run it again to go on.

predict.cpp then runs its weights in C++.
"""

import argparse

import torch
from torch import nn

import stepkeep


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(1, 32)
        self.output = nn.Linear(32, 1)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.output(self.hidden(inputs).tanh())
        return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/exported")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    any_batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Network(), (torch.zeros(2, 1),), dynamic_shapes=any_batch)
    model = program.module()  # Or torch.export.load("network.pt2").module()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    with stepkeep.Checkpointer(arguments.dir, every_steps=100, keep_last=2) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer)
        for step in range(checkpoints.on_train_begin().step + 1, arguments.steps + 1):
            inputs = torch.rand(64, 1) * 2 - 1
            loss = (model(inputs) - (3 * inputs).sin()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if checkpoints.on_step_end(step).stop:
                break

    for value in model(torch.linspace(-1, 1, 5).unsqueeze(1)):
        print(f"{value.item():.6f}")


if __name__ == "__main__":
    main()
