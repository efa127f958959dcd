"""A Reader on a bucket, and Ctrl-C while the server says nothing."""

import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest
from runs import THREE_PARTS, command

import stepkeep


def test_a_reader_lists_reads_and_follows_a_bucket_with_no_write(mirror, relay):
    reader = stepkeep.Reader(mirror.address)
    commits = reader.follow()
    run = mirror.fill(1, 2, size=THREE_PARTS)
    relay.seen.clear()
    assert [each.step for each in commits] == [each.step for each in reader.list()] == [1, 2]
    for source in (reader, stepkeep.Reader(reader.list()[1].path)):
        assert np.array_equal(source.open().read("model")["weights"], run.weights_at(2))
    assert all(line.startswith("GET") for line in relay.seen)
    mirror.damage("step-00000001/model.safetensors")
    with pytest.raises(stepkeep.ChecksumMismatchError):
        reader.open(1).read("model")


def test_an_old_damaged_manifest_does_not_hide_the_latest_and_a_new_one_is_no_fallback(mirror):
    mirror.fill(1, 2, 3)
    mirror.damage("step-00000001/manifest.json")
    assert stepkeep.Reader(mirror.address).open().step == 3
    mirror.damage("step-00000003/manifest.json")
    with pytest.raises(stepkeep.ChecksumMismatchError):
        stepkeep.Reader(mirror.address).open()


def test_following_goes_on_after_a_damaged_checkpoint_and_ends(mirror):
    mirror.fill(1, 2, 3)
    for step in (1, 3):
        mirror.damage(f"step-0000000{step}/manifest.json")
    commits = stepkeep.Reader(mirror.address).follow(after=0)
    with pytest.raises(stepkeep.ChecksumMismatchError, match="step-00000001"):
        next(commits)
    assert next(commits).step == 2
    with pytest.raises(stepkeep.ChecksumMismatchError, match="step-00000003"):
        next(commits)
    assert not list(commits)


def test_a_follower_that_is_behind_spares_listings_and_sees_a_pruning_and_a_rollback(mirror, relay):
    mirror.fill(*range(1, 8))
    commits = stepkeep.Reader(mirror.address).follow(after=0, timeout_seconds=0)
    assert [next(commits).step for _ in range(2)] == [1, 2]
    relay.seen.clear()
    assert next(commits).step == 3
    assert all("step-00000003" in line or ".stepkeep-" in line for line in relay.seen)
    for key in mirror.objects():
        if key.startswith("step-00000004/"):
            mirror.server.request("DELETE", f"{mirror.prefix}/{key}")
    assert next(commits).step == 5
    assert command("rollback", mirror.address, "--to", 5).returncode == 0
    assert not list(commits)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_read_what_their_parent_has_opened(mirror):
    weights = mirror.fill(1, size=300_000).weights_at(1)
    reader = stepkeep.Reader(mirror.address)
    checkpoint = reader.open()

    def work():
        for each in (checkpoint, reader.open()) * 3:
            assert np.array_equal(each.read("model")["weights"], weights)

    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=work, daemon=True) for _ in range(3)]
    for worker in workers:
        worker.start()
    work()
    for worker in workers:
        worker.join(60)
    assert [worker.exitcode for worker in workers] == [0] * 3


@pytest.mark.parametrize("call", ["read", "restore", "load_weights", "verify", "export", "diff"])
def test_a_checkpoint_that_is_pruned_during_a_read_is_not_found(mirror, relay, tmp_path, call):
    size, path = 300_000, f"{mirror.address}/step-00000001"
    folder = mirror.fill(1, size=size).folder

    def rule(exchange):
        # The first chunk, which has the header, still comes.
        is_header = exchange.headers.get("Range", "bytes=0-").startswith("bytes=0-")
        if "model.safetensors" in exchange.path and not is_header:
            prune()
        exchange.forward()

    def prune():
        for key in sorted(mirror.objects()):
            if key.startswith("step-") and not key.endswith("/manifest.json"):
                mirror.server.request("DELETE", f"{mirror.prefix}/{key}")

    if call in ("read", "export", "diff"):
        relay.rule = rule
    else:
        relay.once("GET", "model.safetensors", lambda asked: (prune(), asked.forward()))
    if call == "verify":
        assert "gone" in command(call, mirror.address).stdout
    elif call in ("export", "diff"):
        more = {"export": ["--to", tmp_path / "out"], "diff": [folder]}
        assert "try again" in command(call, path, *more[call]).stderr
    else:
        with stepkeep.Checkpointer(tmp_path / "other", quiet=True) as other:
            other.track(model={"weights": np.zeros(size, np.int32)})
            read = getattr(other, call, lambda at: stepkeep.Reader(at).open().read("model"))
            with pytest.raises(stepkeep.NotFoundError, match="try again"):
                read(mirror.address)


def test_a_rollback_by_the_command_holds_against_the_bucket(mirror):
    folder = mirror.fill(1, 2, 3).folder
    mirror.fill(4, 5)
    assert command("rollback", folder, "--to", 2).returncode == 0
    with mirror.run(folder=folder) as run:
        assert run.resume() == 2
    assert mirror.resumed_step() == 2


def start(mirror):
    mirror.run().resume()


def save_and_close(mirror):
    run = mirror.run()
    run.save(1)
    run.close()


def read(mirror):
    stepkeep.Reader(mirror.address).list()


def train_in_a_block(mirror):
    with mirror.run() as run:
        run.resume()
        run.train(1)
        threading.Event().wait(60)


@pytest.mark.parametrize("call", [start, save_and_close, read, train_in_a_block])
def test_ctrl_c_cancels_a_request_that_gets_no_answer(mirror, relay, call):
    def interrupt(_):
        os.kill(os.getpid(), signal.SIGINT)
        relay.released.wait()

    relay.once("GET" if call in (start, read) else "PUT", "", interrupt)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            call(mirror)
    finally:
        signal.signal(signal.SIGINT, earlier)
    # Had the request timed out instead, it would have been made again.
    assert relay.seen.count(relay.seen[-1]) == 1
