"""The sample as several real processes, started by torchrun or as a scheduler starts them."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from support.trainer import ending, first_step, saved_steps

STEPS = 600
FOREVER = 1_000_000


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def command(folder, steps, *settings):
    changes = [word for setting in settings for word in ("--set", setting)]
    return [os.environ["PROGRAM"], "--dir", folder, "--steps", str(steps), *changes]


@contextlib.contextmanager
def running(words, stop_with=signal.SIGKILL, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop_with)


@contextlib.contextmanager
def ranks(size, words, prepare_last=None):
    """Without an agent, so that rank 0 hosts the store."""
    world = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                running(
                    words,
                    env=os.environ | world | {"RANK": str(rank)},
                    preexec_fn=prepare_last if rank == size - 1 else None,
                )
            )
            for rank in range(size)
        ]


def outcome(process):
    out, err = process.communicate(timeout=200)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def attempt(size, words):
    with ranks(size, words) as processes:
        return [outcome(process) for process in processes]


def agreed(results):
    """The first step, the last one and the weights, which all ranks must share."""
    assert [result.returncode for result in results] == [0] * len(results), results
    (story,) = {(first_step(result.stdout), *ending(result.stdout)) for result in results}
    return story


def await_a_checkpoint(folder, process):
    deadline = time.monotonic() + 200
    while not saved_steps(folder):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


def worker(agent, rank):
    for children in Path(f"/proc/{agent.pid}/task").glob("*/children"):
        for child in children.read_text().split():
            if f"RANK={rank}" in Path(f"/proc/{child}/environ").read_text().split("\0"):
                return int(child)
    raise LookupError(f"torchrun has no rank {rank}")


def test_killed_and_restarted_by_torchrun_it_ends_with_the_same_weights(tmp_path):
    _, _, unbroken = agreed(attempt(2, command(tmp_path / "unbroken", STEPS)))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"]
    # The rank that is left would outlive torchrun's SIGTERM, and its 30 s of patience.
    with running(torchrun + command(tmp_path, STEPS, "signals=none"), signal.SIGTERM) as agent:
        await_a_checkpoint(tmp_path, agent)
        os.kill(worker(agent, 1), signal.SIGKILL)
        result = outcome(agent)
    assert result.returncode == 0, result.stderr
    starts = [int(step) for step in re.findall(r"starting after step (\d+)", result.stdout)]
    assert starts == [0, 0, starts[-1], starts[-1]] and 0 < starts[-1] < STEPS
    assert re.findall(r"step (\d+) weights (\w+)", result.stdout) == [(str(STEPS), unbroken)] * 2


def test_sigterm_to_one_rank_stops_both_at_one_step_from_which_they_go_on(tmp_path):
    with ranks(2, command(tmp_path, FOREVER)) as processes:
        await_a_checkpoint(tmp_path, processes[0])
        processes[1].send_signal(signal.SIGTERM)
        _, stopped_at, _ = agreed([outcome(process) for process in processes])
    assert saved_steps(tmp_path)[-1] == stopped_at
    last = stopped_at + 5
    _, _, weights = agreed(attempt(2, command(tmp_path / "unbroken", last)))
    assert agreed(attempt(2, command(tmp_path, last))) == (stopped_at, last, weights)


def test_a_run_goes_from_two_ranks_to_three_and_to_one_if_asked(tmp_path):
    _, step, weights = agreed(attempt(2, command(tmp_path, 10)))
    for refused in attempt(3, command(tmp_path, 20)):
        assert refused.returncode == 1
        assert "saved by 2 ranks, and this run has 3" in refused.stderr

    reshard = "on_world_change=reshard"
    for size in (3, 1):
        assert agreed(attempt(size, command(tmp_path, step, reshard))) == (step, step, weights)
        results = attempt(size, command(tmp_path, step + 5, reshard))
        assert "start afresh: rng\n" in results[0].stderr
        _, step, weights = agreed(results)
        newest = tmp_path / f"step-{step:08d}"
        assert json.loads((newest / "manifest.json").read_text())["world_size"] == size
        assert json.loads((newest / "sampler.json").read_text())["batches"] == step
    assert saved_steps(tmp_path) == [10, 15, 20]


def test_a_rank_killed_in_mid_save_is_named_and_nothing_is_published(tmp_path):
    def die_in_the_first_large_write():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))  # A generator has 5 kB.

    _, _, weights = agreed(attempt(2, command(tmp_path, 25)))
    words = command(tmp_path, STEPS, "mode=sync", "timeout_seconds=8")
    with ranks(2, words, die_in_the_first_large_write) as processes:
        main, killed = [outcome(process) for process in processes]
    assert (main.returncode, killed.returncode) == (1, -signal.SIGXFSZ)
    assert re.search("rank 1 did not answer .* the commit of step 50", main.stderr)
    assert saved_steps(tmp_path) == [25]
    assert agreed(attempt(2, command(tmp_path, 25))) == (25, 25, weights)
