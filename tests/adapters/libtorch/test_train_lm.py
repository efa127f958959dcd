"""The sample as a real process, which is killed, stopped and started again."""

import json
import os
import random
import re
import shutil
import signal

import pytest
from support.trainer import attempt, ending, finish, first_step, interrupt, saved_steps

STEPS = 100


class Run:
    def __init__(self, data, folder):
        self.data = data
        self.folder = folder

    def command(self, *arguments, steps=STEPS):
        places = ["--data", self.data, "--dir", self.folder]
        return [os.environ["PROGRAM"], *places, "--steps", str(steps), *arguments]

    def attempt(self, *arguments, steps=STEPS):
        return attempt(self.command(*arguments, steps=steps))

    def train(self, *arguments, steps=STEPS):
        return finish(self.command(*arguments, steps=steps))

    def interrupt(self, signal_number):
        return interrupt(self.command(steps=1_000_000), self.folder, signal_number)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Its last tenth runs backwards, so the more the model learns, the worse it validates."""
    text = "".join(random.Random(0).choices(["red ", "mint ", "black "], k=2000))
    file = tmp_path_factory.mktemp("data") / "text"
    file.write_text(text + text[: len(text) // 9][::-1])
    return file


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    run = Run(data, tmp_path_factory.mktemp("unbroken"))
    run.output = run.train("--set", "keep_last=2").stdout
    return run


@pytest.fixture
def run(data, tmp_path):
    return Run(data, tmp_path / "run")


def test_after_sigkill_it_ends_with_the_same_weights(run, unbroken):
    assert run.interrupt(signal.SIGKILL)[0] == -signal.SIGKILL
    output = run.train().stdout
    assert 0 < first_step(output) < STEPS
    assert ending(output) == ending(unbroken.output)


def test_on_sigterm_it_saves_the_step_it_is_at_and_later_goes_on_from_there(run, unbroken):
    status, output = run.interrupt(signal.SIGTERM)
    stopped_at = ending(output)[0]
    assert (status, saved_steps(run.folder)[-1]) == (0, stopped_at)
    output = run.train().stdout
    assert first_step(output) == stopped_at < STEPS
    assert ending(output) == ending(unbroken.output)


def test_a_finished_run_can_be_taken_further(run, unbroken):
    early = run.train(steps=7).stdout
    assert ending(early)[1] != ending(unbroken.output)[1]
    output = run.train().stdout
    assert (first_step(output), ending(output)) == (7, ending(unbroken.output))


def test_a_finished_run_started_again_trains_no_more(unbroken):
    output = unbroken.train().stdout
    assert (first_step(output), ending(output)) == (STEPS, ending(unbroken.output))
    assert len(ending(output)[1]) == 64


def test_the_best_step_is_kept_beside_the_newest(unbroken):
    reports = re.findall(r"step (\d+) loss \S+ val_loss (\S+)", unbroken.output)
    best = int(min(reports, key=lambda report: float(report[1]))[0])
    assert best < 75
    assert saved_steps(unbroken.folder) == [best, 75, 100]


def test_a_damaged_newest_checkpoint_is_reported_and_passed_over(run, unbroken):
    shutil.copytree(unbroken.folder, run.folder)
    file = run.folder / "step-00000100" / "optimizer.safetensors"
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    result = run.train()
    assert file.name in result.stderr
    assert (first_step(result.stdout), ending(result.stdout)) == (75, ending(unbroken.output))


def test_set_wins_over_config_which_wins_over_the_defaults(run, tmp_path):
    config = tmp_path / "settings.json"
    config.write_text(json.dumps({"dir": str(tmp_path / "no"), "every_steps": 2, "keep_last": 9}))
    run.train("--set", "every_steps=1", "--config", config, steps=5)
    assert saved_steps(run.folder) == [1, 2, 3, 4, 5]


def test_other_data_is_refused(data, unbroken, tmp_path):
    other = tmp_path / "other"
    other.write_text(data.read_text().upper())
    result = Run(other, unbroken.folder).attempt()
    assert result.returncode == 1
    assert "data_sha256" in result.stderr


@pytest.mark.parametrize(("text", "cause"), [(None, "cannot read"), ("short", "has 5 bytes")])
def test_missing_or_short_data_is_named(tmp_path, text, cause):
    file = tmp_path / "corpus.txt"
    if text is not None:
        file.write_text(text)
    result = Run(file, tmp_path / "run").attempt()
    assert result.returncode == 1
    assert cause in result.stderr and file.name in result.stderr


def test_a_mistyped_setting_or_step_count_is_refused(run):
    assert "every_steps" in run.attempt("--set", "every_step=3").stderr
    assert run.attempt(steps=0).returncode == 2
    assert not run.folder.exists()
