"""A run that has lost its disk goes on from the bucket."""

import json
import random
import shutil
import signal
import subprocess

import pytest
from runs import PROGRAMS, THREE_PARTS, command
from seaweed import wait_until
from support.trainer import ending, finish, first_step

import stepkeep


def test_a_file_goes_up_in_parts_between_a_claim_and_the_checksums(mirror, relay):
    first = mirror.fill(1, size=THREE_PARTS)
    writes = [line for line in relay.seen if line.startswith(("PUT", "POST")) and "/step-" in line]
    assert writes[0].endswith("/.stepkeep-upload") and writes[-1].endswith("/XXH128SUMS")
    assert sum("partNumber=" in line for line in writes) == 3
    assert first.heard("uploaded")[0].bytes > first.weights.nbytes

    with mirror.run(THREE_PARTS) as second:
        assert second.resume() == 1
    assert [event.step for event in second.heard("downloaded")] == [1]
    assert not second.heard("uploaded")
    assert command("diff", first.folder, second.folder).returncode == 0


@pytest.mark.skipif(not (PROGRAMS / "train_lm").exists(), reason="built without LibTorch")
def test_train_lm_killed_and_without_its_folder_ends_with_the_unbroken_bits(mirror, tmp_path):
    data, folder = tmp_path / "text", tmp_path / "run"
    data.write_text("".join(random.Random(0).choices(["red ", "mint ", "black "], k=2000)))
    training = [PROGRAMS / "train_lm", "--data", data, "--steps", "100", "--set", "every_steps=10"]
    mirrored = [*training, "--dir", folder, "--set", f"mirror={mirror.address}"]

    with subprocess.Popen(mirrored, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: mirror.committed() or process.poll() is not None)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    shutil.rmtree(folder)

    output = finish(mirrored).stdout
    assert 0 < first_step(output) < 100
    assert ending(output) == ending(finish([*training, "--dir", tmp_path / "unbroken"]).stdout)


def test_a_damaged_checkpoint_in_the_bucket_falls_back_to_the_one_before(mirror):
    mirror.fill(1, 2)
    mirror.damage("step-00000002/model.safetensors")
    with mirror.run() as run:
        assert run.resume() == 1
        assert "model.safetensors" in run.heard("fell_back")[0].message
        run.train(2)
    assert mirror.resumed_step() == 2


def test_retention_removes_every_object_of_what_it_drops(mirror):
    with mirror.run(keep_last=2) as run:
        run.resume()
        for step in range(1, 5):
            run.train(step)
            wait_until(lambda: f"step-{step:08d}" in mirror.committed())  # noqa: B023
    assert mirror.folders() == {"step-00000003", "step-00000004"}


def test_more_than_a_thousand_objects_are_listed_fetched_and_removed(mirror, tmp_path):
    (tmp_path / "words").mkdir()
    for number in range(1010):
        (tmp_path / f"words/{number} é+%.txt").write_text(str(number))
    with mirror.run() as run:
        run.track_files("words", tmp_path / "words")
        run.resume()
        run.train(1)
    assert len(mirror.objects()) > 1010

    with mirror.run(keep_last=1) as run:
        (tmp_path / "none").mkdir()
        run.track_files("words", tmp_path / "none")
        assert run.resume() == 1
        assert len(list(run.folder.glob("step-00000001/assets/words/* é+%.txt"))) == 1010
        run.train(2)
    assert mirror.folders() == {"step-00000002"}


def test_of_two_runs_begun_on_one_prefix_the_first_hears_of_the_second_between_saves(mirror):
    first = mirror.run()
    assert first.resume() == 0
    mirror.fill(1, size=50)
    before = mirror.objects()
    with pytest.raises(stepkeep.LockedError, match="taken over"):
        wait_until(first.poll)
    first.on_failure()
    assert mirror.objects() == before
    assert mirror.resumed_step(50) == 1


def test_the_command_lists_and_verifies_an_address(mirror):
    mirror.fill(1, 2)
    listing = json.loads(command("ls", "--json", mirror.address).stdout)
    assert [(info["step"], info["latest"]) for info in listing] == [(1, False), (2, True)]
    assert command("verify", f"{mirror.address}/").returncode == 0

    mirror.damage("step-00000002/model.safetensors")
    result = command("verify", mirror.address)
    assert result.returncode == 1 and "model.safetensors" in result.stdout + result.stderr
    assert command("verify", mirror.address, 1).returncode == 0
