"""A run whose `dir` is in a bucket, and what a job leaves behind for the next."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
from runs import THREE_PARTS, Run, command
from seaweed import wait_until

import stepkeep


def at_home(mirror, size=1000, **settings):
    return Run(mirror.address, None, size, **settings)


def test_a_run_lives_in_the_bucket_and_every_command_works_there(mirror, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    address = mirror.address
    with Run(Path(address), None, THREE_PARTS) as run:
        run.resume()
        run.train(1, 2, 3, 4)
    assert str(run.heard("committed")[0].path) == f"{address}/step-00000001"
    with at_home(mirror, THREE_PARTS) as run:
        assert run.resume() == 4
    with stepkeep.Reader(address).open(2) as checkpoint:
        assert np.array_equal(checkpoint.read("model")["weights"], run.weights_at(2))
    assert not list(tmp_path.iterdir())

    def succeeds(*arguments):
        result = command(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    assert succeeds("show", address)["step"] == 4
    assert command("diff", f"{address}/step-00000001", address).returncode == 1
    assert succeeds("export", address, "--module", "model")["path"].startswith(
        f"{address}/exports/"
    )
    succeeds("export", address, "--module", "model", "--to", tmp_path / "copy")
    succeeds("rollback", address, "--to", "1")
    assert succeeds("rollback", address, "--undo")["step"] == 4
    assert len(succeeds("rollback", address, "--to", "3")["set_aside"]) == 1
    assert len(succeeds("prune", address, "--keep-last", "2", "--set-aside")["pruned"]) == 2
    assert [each["status"] for each in succeeds("verify", address)] == ["ok"] * 3
    assert mirror.folders() == {"step-00000002", "step-00000003", "exports"}
    with Run(tmp_path / "next", None, THREE_PARTS, init_from=address) as run:
        assert run.resume() == 3


def test_a_bucket_over_its_quota_can_be_pruned(mirror, relay):
    mirror.fill(1, 2)
    relay.rule = lambda request: (
        request.refuse(403, "QuotaExceeded") if request.command == "PUT" else request.forward()
    )
    assert command("prune", mirror.address, "--keep-last=1").returncode == 0
    assert mirror.folders() == {"step-00000002"}


def test_a_prefix_of_runs_is_listed_without_a_guess_at_who_writes(mirror):
    for name, step in [("a", 1), ("b", 2)]:
        with Run(f"{mirror.address}/{name}", None) as run:
            run.resume()
            run.train(step)
    runs = json.loads(command("ls", mirror.address, "--json").stdout)
    assert [(each["run"], each["step"], each["writing"]) for each in runs] == [
        ("a", 1, None),
        ("b", 2, None),
    ]


def test_an_export_is_mirrored(mirror):
    with mirror.run() as run:
        run.resume()
        run.train(1)
        run.export_weights(module="model")
    verdicts = json.loads(command("verify", mirror.address, "--json").stdout)
    assert [("exports" in each["path"], each["status"]) for each in verdicts] == [
        (False, "ok"),
        (True, "ok"),
    ]
    with mirror.run(folder=run.folder) as again:
        again.resume()
    assert not again.heard("uploaded")


@pytest.mark.parametrize("late", ["/model.safetensors", "/XXH128SUMS"])
@pytest.mark.parametrize("is_home", [True, False], ids=["dir", "mirror"])
def test_a_preempted_jobs_late_request_does_not_break_its_successor(mirror, relay, late, is_home):
    def start(**settings):
        run = at_home(mirror, **settings) if is_home else mirror.run(**settings)
        run.resume()
        return run

    start().__exit__(None, None, None)
    landed = threading.Event()
    arrived = relay.once(
        "PUT",
        f"step-00000001{late}",
        lambda request: (relay.released.wait(), request.ask_server(), landed.set(), stuck.wait()),
    )
    stuck, preempted = threading.Event(), start(timeout_seconds=1)
    preempted.on_step_end(1)
    assert arrived.wait(60)
    with start() as successor:
        relay.released.set()
        assert landed.wait(60)
        successor.train(1, 2)
    assert not successor.heard("upload_failed")
    assert command("verify", mirror.address).returncode == 0
    assert [each.step for each in stepkeep.Reader(mirror.address).list()] == [1, 2]
    with stepkeep.Reader(mirror.address).open(1) as checkpoint:
        assert np.array_equal(checkpoint.read("model")["weights"], successor.weights_at(1))

    stuck.set()
    with pytest.raises(stepkeep.LockedError, match="taken over"):
        wait_until(preempted.wait)
    preempted.on_failure()


@pytest.mark.parametrize("is_home", [True, False], ids=["dir", "mirror"])
def test_a_role_that_may_not_list_uploads_still_prunes_and_clears(mirror, relay, is_home):
    mirror.server.request("PUT", f"{mirror.prefix}/step-00000009/.stepkeep-upload", b"run id\n")
    relay.rule = lambda request: (
        request.refuse(403, "AccessDenied")
        if request.command == "GET" and "uploads" in request.path.partition("?")[2].split("&")
        else request.forward()
    )
    with at_home(mirror, keep_last=1) if is_home else mirror.run(keep_last=1) as run:
        run.resume()
        run.train(1, 2, 3)
    assert any("?uploads" in line or "&uploads" in line for line in relay.seen)
    assert [each.step for each in stepkeep.Reader(mirror.address).list()] == [3]
    assert "step-00000009/.stepkeep-upload" not in mirror.objects()
    assert not run.heard("warning")
