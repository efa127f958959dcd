"""GPT-2 with Adam: the state that is saved, and the training that saving slows down."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocabulary: int = 50257
    context: int = 1024


SIZES = {
    "tiny": Size(2, 64, 512, 64),
    "small": Size(12, 768),
    "medium": Size(24, 1024),
    "large": Size(36, 1280),
}


class Gpt2(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                size.width,
                size.width // 64,
                4 * size.width,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(size.layers)
        )
        self.norm = nn.LayerNorm(size.width)

    def forward(self, batch):
        inputs, targets = batch[:, :-1], batch[:, 1:]
        length = inputs.shape[1]
        hidden = self.tokens(inputs) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, batch.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = functional.linear(self.norm(hidden), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Workload:
    def __init__(self, size, device):
        torch.manual_seed(0)
        self.device = torch.device(device)
        self.model = Gpt2(size).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-5, fused=True)
        shape = (8, size.context) if self.device.type == "cuda" else (1, 64)
        self.batch = torch.randint(size.vocabulary, shape, device=device)
        self.backward()
        self.update()

        self.parameters = dict(self.model.named_parameters())
        self.moments = {
            f"{name}.{field}": self.optimizer.state[parameter][field].uniform_(1e-6, 1e-3)
            for name, parameter in self.parameters.items()
            for field in ("exp_avg", "exp_avg_sq")
        }
        self.state = {
            name: each.detach() for name, each in (self.parameters | self.moments).items()
        }
        self.bytes = sum(tensor.nbytes for tensor in self.state.values())

    def backward(self):
        self.optimizer.zero_grad(set_to_none=False)
        self.model(self.batch).backward()

    def update(self):
        self.optimizer.step()

    def synchronize(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
