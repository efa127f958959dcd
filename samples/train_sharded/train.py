"""Fine-tunes a language model under FSDP2: torchrun --nproc-per-node 2 train.py --data F --dir D.

Kill it and start it again, also on another count of ranks. It ends with an export that
`from_pretrained` opens.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepkeep

LENGTH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="a text file")
    parser.add_argument("--dir", required=True, help="the run folder")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    torch.manual_seed(dist.get_rank())

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.data.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"]
    if len(tokens) < LENGTH:
        parser.error(f"{options.data} has fewer than {LENGTH} tokens")
    pieces = TensorDataset(torch.tensor(tokens).unfold(0, LENGTH, LENGTH))
    loader = DataLoader(pieces, batch_size=2, sampler=DistributedSampler(pieces))

    model = AutoModelForCausalLM.from_pretrained(options.model)
    torch.nn.Module.train(model)
    blocks = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    with stepkeep.Checkpointer(
        options.dir, every_steps=4, keep_last=2, on_world_change="reshard", export="bf16"
    ) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer, loader=loader, tokenizer=tokenizer)
        start = checkpoints.on_train_begin()
        step, epoch = start.step, start.epoch
        while step < options.steps:
            loader.sampler.set_epoch(epoch)  # type: ignore[attr-defined]
            for (batch,) in loader:
                optimizer.zero_grad()
                model(input_ids=batch.to(device), labels=batch.to(device)).loss.backward()
                optimizer.step()
                if checkpoints.on_step_end(step := step + 1).stop or step == options.steps:
                    return
            checkpoints.on_epoch_end()
            epoch += 1


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
