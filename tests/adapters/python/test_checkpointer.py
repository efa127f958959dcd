"""The calls themselves: arguments, hooks, events, errors and lifetime."""

import contextlib
import datetime
import errno
import gc
import itertools
import json
import logging
import signal
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from round_trips import Box, restore, save

import stepkeep


def opened(folder, state=None, **settings):
    checkpoints = stepkeep.Checkpointer(folder, **settings)
    checkpoints.track(state={} if state is None else state)
    return checkpoints


def steps(folder):
    return [info.step for info in stepkeep.Checkpointer(folder).list()]


def train(checkpoints, last):
    for step in range(checkpoints.on_train_begin().step + 1, last + 1):
        checkpoints.on_step_end(step)


def test_leaving_the_block_saves_the_final_step_once(tmp_path):
    with opened(tmp_path, every_steps=10) as checkpoints:
        train(checkpoints, 25)
    with opened(tmp_path, every_steps=10) as checkpoints:
        train(checkpoints, 27)
        checkpoints.on_train_end()
    assert steps(tmp_path) == [10, 20, 25, 27]
    with pytest.raises(stepkeep.InvalidUseError, match="closed"):
        checkpoints.poll()
    with pytest.raises(stepkeep.InvalidUseError, match="closed"):
        checkpoints.request_save()


def test_an_exception_in_the_block_finishes_the_save_in_flight_and_starts_none(tmp_path):
    with pytest.raises(ZeroDivisionError), opened(tmp_path, every_steps=10) as checkpoints:
        train(checkpoints, 11)
        raise ZeroDivisionError
    assert steps(tmp_path) == [10]


def test_a_listener_that_fails_after_an_exception_in_the_block_does_not_keep_it_open(tmp_path):
    with pytest.raises(KeyError), opened(tmp_path) as checkpoints:
        kinds = ["committed"]
        checkpoints.add_listener(lambda event: kinds.append(event.kind))
        while kinds[-1] == "committed":  # A quick save may end before the call returns.
            checkpoints.save(len(kinds))
        checkpoints.add_listener(lambda event: {}[event.kind])
        raise ZeroDivisionError
    with pytest.raises(stepkeep.InvalidUseError, match="closed"):
        checkpoints.wait()


def test_dropping_a_checkpointer_finishes_its_save_and_unlocks_the_folder(tmp_path):
    first = opened(tmp_path)
    first.save(1)
    with pytest.raises(stepkeep.LockedError):
        opened(tmp_path).on_train_begin()
    del first
    assert opened(tmp_path).on_train_begin().step == 1


@pytest.mark.parametrize("how", ["close", "drop"])
def test_what_was_tracked_is_let_go_without_a_collection(tmp_path, how):
    checkpoints = opened(tmp_path, box := Box(np.ones(1)))
    checkpoints.save(1)
    checkpoints.restore()
    array = weakref.ref(box.state)
    del box
    gc.disable()
    try:
        if how == "close":
            checkpoints.close()
        else:
            del checkpoints
        assert array() is None
    finally:
        gc.enable()


def test_settings_may_be_written_as_python_values(tmp_path):
    with opened(
        tmp_path / "a b é",
        at_steps=(step for step in range(2, 5, 2)),
        every_steps=np.int64(5),
        every_seconds=datetime.timedelta(days=1),
        signals={signal.SIGUSR1},
        keep_last=None,
        max_shard_bytes="1 MiB",
    ) as checkpoints:
        train(checkpoints, 5)
        assert not checkpoints.on_step_end(np.int32(6))
        signal.raise_signal(signal.SIGUSR1)
        assert checkpoints.on_step_end(7).stop
    assert steps(tmp_path / "a b é") == [2, 4, 5, 7]


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"every_step": 1}, "every_steps"),
        ({"keep_last": -1}, "keep_last"),
        ({"name": object()}, r"settings\['name'\]"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, settings, cause):
    with pytest.raises(stepkeep.InvalidSettingError, match=cause):
        stepkeep.Checkpointer(tmp_path, **settings)


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda each: each.save(2**64 + 1), "64 bits"),
        (lambda each: each.on_step_end(1.5), "integer"),
        (lambda each: each.restore("latest\0ignored"), "NUL"),
        (lambda each: each.track(**{"a\0b": {}}), "NUL"),
        (lambda each: each.track(state={}), "tracked already"),
        (lambda each: each.track_files("a", None), "must be text"),
        (lambda each: each.track_writer("a", "file.txt"), "callable"),
        (lambda each: each.add_listener(None), "callable"),
        (lambda each: each.save(1, tag="../up"), "cannot name"),
        (lambda each: each.save(1, skip="state"), "skip"),
        (lambda each: each.on_evaluation(1, {"loss": np.ones(2)}), "'loss' is not a single number"),
        (lambda each: each.on_evaluation(1, {"loss": 10**400}), "'loss' is not a single number"),
        (lambda each: each.on_evaluation(1, 0.5), "must be a dict"),
    ],
)
def test_a_bad_argument_is_refused_and_nothing_is_saved(tmp_path, call, cause):
    with opened(tmp_path) as checkpoints:
        checkpoints.on_train_begin()
        with pytest.raises(stepkeep.InvalidUseError, match=cause):
            call(checkpoints)
    assert steps(tmp_path) == []


def test_a_failure_of_the_system_is_an_os_error_too(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file") as failure:
        opened(tmp_path / "file/run").on_train_begin()
    assert isinstance(failure.value, stepkeep.IoError)
    assert failure.value.errno in (errno.ENOTDIR, errno.EEXIST)


def test_metrics_choose_the_best_and_a_rollback_sets_the_rest_aside(tmp_path, monkeypatch):
    state = {}
    with opened(tmp_path, state, every_steps=1, best_metric="loss") as checkpoints:
        checkpoints.on_train_begin()
        for step, loss in enumerate([float("nan"), np.float32(0.5), 0.9], 1):
            state["step"] = step
            checkpoints.on_evaluation(step, {"loss": loss})
            checkpoints.on_step_end(step)
            checkpoints.on_epoch_end()
        checkpoints.wait()
        first, best, _ = checkpoints.list()
        assert np.isnan(first.metrics["loss"]) and best.best and best.metrics == {"loss": 0.5}
        checkpoints.verify(2)
        monkeypatch.chdir(tmp_path)
        with pytest.raises(stepkeep.NotFoundError):
            checkpoints.verify(Path("best"))
        assert checkpoints.rollback("best") == stepkeep.Start(2, 2, best.path, None, None)
    assert state == {"step": 2}
    assert restore(tmp_path, state={}).step == 2


def test_a_path_to_resume_from_is_never_taken_for_a_keyword(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("never", 3, state={})
    with opened("run", resume=Path("never")) as checkpoints:
        assert checkpoints.on_train_begin().step == 3


def test_files_and_writers_land_in_the_checkpoint(tmp_path):
    (tmp_path / "words.txt").write_text("a")
    with opened(tmp_path / "run") as checkpoints:
        checkpoints.track_files("vocabulary", tmp_path / "words.txt")
        checkpoints.track_writer("config", lambda folder: (folder / "config.json").write_text("1"))
        path = checkpoints.save(1, tag="mine", skip=["rng"])
    assert (path / "assets/vocabulary/words.txt").read_text() == "a"
    assert "config.json" in (path / "XXH128SUMS").read_text()
    assert (
        path.name == "mine"
        and "rng" not in json.loads((path / "manifest.json").read_text())["items"]
    )


def test_events_reach_logging_and_listeners(tmp_path, caplog):
    save(tmp_path, 1, state={})
    (save(tmp_path, 2, state={}) / "state.json").write_text("[]\n")
    events = []
    with caplog.at_level(logging.INFO, "stepkeep"), opened(tmp_path) as checkpoints:
        checkpoints.add_listener(events.append)
        train(checkpoints, 3)
    kinds = ["fell_back", "set_aside", "restored", "started", "committed"]
    assert [event.kind for event in events] == kinds
    assert (events[-1].step, events[-1].path) == (3, tmp_path / "step-00000003")
    assert events[-1].bytes > 0 and events[-1].seconds > 0 and "state.json" in events[0].message
    assert [each.levelname for each in caplog.records] == ["WARNING"] * 2 + ["INFO"] * 2
    assert str(events[-1]) in caplog.records[-1].getMessage()

    caplog.clear()
    with caplog.at_level(logging.INFO, "stepkeep"), opened(tmp_path, quiet=True) as checkpoints:
        train(checkpoints, 4)
    assert not caplog.records


EXCEPTIONS = [
    ValueError("mine"),
    KeyboardInterrupt(),
    SystemExit(3),
    StopIteration(),
    GeneratorExit(),
]


@pytest.mark.parametrize("exception", EXCEPTIONS, ids=repr)
@pytest.mark.parametrize("place", ["state_dict", "writer", "listener"])
def test_your_own_exception_reaches_you_as_itself(tmp_path, place, exception):
    failing = set()

    def perhaps(here):
        if here in failing:
            failing.clear()
            raise exception

    box = Box()
    box.state_dict = lambda: perhaps("state_dict")
    with opened(tmp_path, box, mode="sync") as checkpoints:
        checkpoints.track_writer("files", lambda _: perhaps("writer"))
        checkpoints.add_listener(lambda _: perhaps("listener"))
        failing.add(place)
        with pytest.raises(type(exception)) as failure:
            checkpoints.save(1)
        assert failure.value is exception
        checkpoints.save(2)
    assert steps(tmp_path) == ([1, 2] if place == "listener" else [2])


def test_after_a_load_that_failed_half_way_saving_is_refused(tmp_path):
    save(tmp_path, state=(box := Box()))
    box.load_state_dict = lambda _: 1 / 0
    with opened(tmp_path, box) as checkpoints:
        with pytest.raises(ZeroDivisionError):
            checkpoints.restore()
        with pytest.raises(stepkeep.InvalidUseError, match="half-way"):
            checkpoints.save(2)


@pytest.mark.parametrize("call", ["wait", "close"])
def test_a_callback_may_request_a_save_and_nothing_else(tmp_path, call):
    refusals = []

    def intrude():
        try:
            getattr(checkpoints, call)()
        except stepkeep.InvalidUseError as refusal:
            refusals.append(str(refusal))

    def write(_folder):
        intrude()
        (other := threading.Thread(target=intrude)).start()
        other.join()
        checkpoints.request_save()

    with opened(tmp_path, save_final=False) as checkpoints:
        checkpoints.track_writer("files", write)
        checkpoints.on_train_begin()
        checkpoints.save(1)
        checkpoints.on_step_end(2)
    assert steps(tmp_path) == [1, 2]
    assert len(refusals) == 4 and all("in use" in each for each in refusals)


def test_any_thread_may_take_its_turn(tmp_path):
    with opened(tmp_path) as checkpoints:
        (other := threading.Thread(target=checkpoints.save, args=[1])).start()
        other.join()
        checkpoints.save(2)
    assert steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("call", ["restore", "on_train_begin"])
def test_ctrl_c_at_any_line_of_the_first_start_leaves_the_checkpointer_usable(tmp_path, call):
    def opened():
        checkpoints = stepkeep.Checkpointer(tmp_path, quiet=True)
        checkpoints.track(counts=counts)
        return checkpoints

    def interrupt(frame, event, _):
        nonlocal lines_left
        is_bookkeeping = frame.f_code.co_name in {"call", "record", "_record", "add", "_start"}
        if event == "line" and is_bookkeeping and (lines_left := lines_left - 1) == 0:
            raise KeyboardInterrupt
        return interrupt

    counts = {"steps": 1}
    with opened() as checkpoints:
        checkpoints.save(1)
    for line in itertools.count(1):
        lines_left, counts["steps"] = line, 0
        with opened() as checkpoints:
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(interrupt)
                getattr(checkpoints, call)()
            sys.settrace(None)
            assert (checkpoints.restore().step, counts["steps"]) == (1, 1)
        if lines_left > 0:
            break
    assert line > 20


def test_a_torch_archive_is_named_and_the_advice_for_it_works(tmp_path):
    saved, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    with stepkeep.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.track(model=model)
        with pytest.raises(stepkeep.MalformedError, match=r"torch.save archive.*save_file"):
            checkpoints.load_weights(tmp_path / "model.pt")
        safetensors.torch.save_file(torch.load(tmp_path / "model.pt"), tmp_path / "blob")
        checkpoints.load_weights(tmp_path / "blob")
    assert torch.equal(model.weight, saved.weight)
