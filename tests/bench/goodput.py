"""Measures the training time that failures cost. It kills a job of two nodes at seeded times, and
wipes one node's disk each time. The shared storage is slow."""

import argparse
import math
import multiprocessing
import os
import random
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import goodput_job as job
import torch

import stepkeep

processes = multiprocessing.get_context("forkserver")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="./dev bench goodput", description=__doc__)
    parser.add_argument("--dir", type=Path, default="build", help="for the runs")
    parser.add_argument("--failures", type=int, default=5)
    parser.add_argument("--between", type=float, default=12, help="mean seconds between failures")
    parser.add_argument(
        "--save-seconds", type=float, default=2, help="the storage needs for a save"
    )
    parser.add_argument("--saves", type=int, default=50, help="over which max_overhead is measured")
    return parser.parse_args()


def slow_down(root, rate):
    """For the processes that are started from now on. Each run's `shared` is in `root / "slow"`."""
    (root / "slow").mkdir()
    library = Path(os.environ["STEPKEEP_LIBRARY"]).with_name("libbench_slow_storage.so")
    os.environ.update(LD_PRELOAD=str(library), SLOW_FOLDER=str(root / "slow"), SLOW_RATE=str(rate))
    os.environ.update(SLOW_CLOCK=str(root / "clock"), GLOO_SOCKET_IFNAME="lo")
    (root / "clock").write_bytes(bytes(8))
    processes.set_forkserver_preload(["goodput_job"])


@contextmanager
def running(kind, every_steps, folder, life):
    """Gives what rank 0 reports, and kills all ranks at the end."""
    reports, report = processes.Pipe(duplex=False)
    ranks = [
        processes.Process(target=job.train, args=(kind, every_steps, folder, life, rank, report))
        for rank in range(job.RANKS)
    ]
    for rank in ranks:
        rank.start()
    report.close()
    try:
        yield reports
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.join()
        with open(os.environ["SLOW_CLOCK"], "r+b") as clock:
            clock.write(bytes(8))  # The dead job's requests no longer hold the storage up.


def new_run(root, name):
    (folder := root / name).mkdir()
    (root / "slow" / name).mkdir()
    (folder / "shared").symlink_to(root / "slow" / name)
    return folder


def plain_step_seconds(root, seconds):
    with running(job.NoSaves, 0, new_run(root, "plain"), 0) as reports:
        reports.recv()
        times = [reports.recv()[1] for _ in range(3)]
        while times[-1] - times[0] < seconds:
            times.append(reports.recv()[1])
    return (times[-1] - times[1]) / (len(times) - 2)


def lost_seconds(root, kind, every_steps, lives, step_seconds):
    """All the time after start-up that has not gone into steps which last."""
    folder = new_run(root, f"{kind.name}-{every_steps}")
    for life, seconds in enumerate(lives):
        with running(kind, every_steps, folder, life) as reports:
            end = reports.recv() + seconds
            while time.monotonic() < end:
                if reports.poll(max(end - time.monotonic(), 0)):
                    reports.recv()
        job.wipe(folder, life % job.RANKS)
    with running(kind, every_steps, folder, len(lives)) as reports:
        ready, (step, resumed) = reports.recv(), reports.recv()
    return sum(lives) + resumed - ready - step * step_seconds


def measured_overhead(folder, budget, saves):
    """The share of the time that saves take, in a loop whose steps only wait."""
    events, state = [], {"weights": torch.rand(16 << 20)}
    with stepkeep.Checkpointer(folder, max_overhead=budget, keep_last=1, quiet=True) as checkpoints:
        checkpoints.add_listener(lambda event: events.append(event.kind))
        checkpoints.track(model=state)
        step, training, began = checkpoints.on_train_begin().step, 0, time.perf_counter()
        while events.count("started") < saves:
            training -= time.perf_counter()
            time.sleep(0.02)
            training += time.perf_counter()
            checkpoints.on_step_end(step := step + 1)
        return 1 - training / (time.perf_counter() - began)


def main():
    options = parse_arguments()
    seeded = random.Random(1)
    lives = [options.between * seeded.uniform(0.5, 1.5) for _ in range(options.failures)]
    young = math.sqrt(2 * options.save_seconds * options.between)
    intervals = {
        job.TorchSave: [young / 4, young / 2, young],
        job.DcpAsyncSave: [options.save_seconds * each for each in (0.6, 1.1, 2)],
        job.Stepkeep: [2 * options.between],
    }
    with TemporaryDirectory(prefix="bench-", dir=options.dir) as scratch:
        root = Path(scratch).resolve()
        share = measured_overhead(root / "overhead", 0.02, options.saves)
        slow_down(root, job.STATE_BYTES / options.save_seconds)
        step_seconds = plain_step_seconds(root, options.between / 2)
        lost = {}
        for kind, each in intervals.items():
            for steps in sorted({max(round(seconds / step_seconds), 1) for seconds in each}):
                lost[kind, steps] = lost_seconds(root, kind, steps, lives, step_seconds)
                print(f"{kind.name}, every {steps}: {lost[kind, steps]:.1f} s", file=sys.stderr)

    print(
        f"{len(lives)} failures in {sum(lives):.0f} s. A step takes {step_seconds:.3f} s, and the "
        f"storage {options.save_seconds:g} s for the state's {job.STATE_BYTES / 1e6:.0f} MB.\n"
    )
    print("| Saved by | Steps between saves to the storage | Seconds lost |\n| --- | --- | --- |")
    for (kind, steps), seconds in lost.items():
        print(f"| {kind.name} | {steps} | {seconds:.1f} |")
    *peers, ours = lost.values()
    print(f"\nstepkeep loses {ours / min(peers):.2f} of what the best peer does (target 0.5).")
    print(f"With max_overhead=2%, {options.saves} saves took {share:.2%} of the time.")


if __name__ == "__main__":
    main()
