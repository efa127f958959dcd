"""Trains in the folder given, and has itself signalled if told how, and who is to get it."""

import os
import subprocess
import sys
import threading
import time

import torch
from torch.utils.data import DataLoader, Dataset

import stepkeep


class Noisy(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index + torch.rand(())


def send(name, target):
    """From another process, as a scheduler does: workers treat their parent's signals apart."""
    kill = f"import os, signal; os.kill({target}, signal.{name})"
    subprocess.run([sys.executable, "-c", kill], start_new_session=True, check=True)


def train(folder, name=None, target=None, start=None):
    torch.manual_seed(0)
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    loader = stepkeep.ResumableLoader(DataLoader(Noisy(), 2, shuffle=True, **workers))
    seen = {"batches": []}
    signals = ["SIGTERM", "SIGUSR1", "SIGXCPU"]
    with stepkeep.Checkpointer(folder, at_steps=[2], signals=signals) as checkpoints:
        checkpoints.track(loader=loader, seen=seen)
        checkpoints.on_train_begin()
        for batch in loader:
            if name and len(seen["batches"]) == 3:
                checkpoints.wait()
                send(name, -os.getpid() if target == "group" else os.getpid())
                time.sleep(0.5)  # The rest of a step, in which a worker's death would be noticed.
            seen["batches"].append(batch.tolist())
            if checkpoints.on_step_end(len(seen["batches"])).stop:
                break
    return seen["batches"], loader


if __name__ == "__main__":
    still_there_at_exit = train(*sys.argv[1:])
elif (
    __name__ == "__mp_main__"
):  # A spawned worker, whose imports may start threads, as NumPy's does.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
