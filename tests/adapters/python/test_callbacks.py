"""Callback and CallbackList."""

import numpy as np
import pytest
from trainer_runs import saved_steps

import stepkeep


class Average(stepkeep.Callback):
    def __init__(self, fail_at=None, error=RuntimeError, stop_at=None):
        self.updates, self.heard = 0, []
        self.fail_at, self.error, self.stop_at = fail_at, error, stop_at

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]

    def on_step_end(self, step):
        if step == self.fail_at:
            raise self.error
        self.updates += 1
        return step == self.stop_at

    def on_restore(self, start):
        self.heard.append(("restored", start.step, self.updates))

    def on_commit(self, commit):
        self.heard.append(("committed", commit.step))


ORDERS = {
    "first": lambda checkpoints, own: [checkpoints, own],
    "last": lambda checkpoints, own: [own, checkpoints],
    "nested": lambda checkpoints, own: [stepkeep.CallbackList([checkpoints]), own],
}


@pytest.fixture(params=ORDERS)
def train(request, tmp_path):
    def run(own, last, **settings):
        with stepkeep.Checkpointer(tmp_path, every_steps=10, **settings) as checkpoints:
            checkpoints.track(model={"w": np.zeros(2)})
            with stepkeep.CallbackList(ORDERS[request.param](checkpoints, own)) as callbacks:
                for step in range(callbacks.on_train_begin().step + 1, last + 1):
                    if callbacks.on_step_end(step):
                        break
        return own

    return run


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_checkpoint_holds_only_a_step_that_every_callback_has_finished(train, tmp_path, error):
    with pytest.raises(error):
        train(Average(fail_at=20, error=error), 30)
    assert saved_steps(tmp_path) == [10]
    resumed = train(Average(), 20)
    assert resumed.updates == 20
    assert resumed.heard == [("restored", 10, 10), ("committed", 20)]


def test_anothers_stop_saves_the_step_and_exports_nothing(train, tmp_path):
    train(Average(stop_at=4), 30, total_steps=30, export="bf16")
    assert saved_steps(tmp_path) == [4]
    assert not (tmp_path / "exports").exists()


def test_each_restore_is_heard_once(tmp_path):
    class Own(stepkeep.Callback):
        def checkpoint_state(self):
            return {"counts": counts}

        def on_restore(self, start):
            heard.append((start.step, counts["steps"]))

        def on_step_end(self, step):
            counts["steps"] += 1
            checkpoints.set_progress(step)

    for is_first in (True, False):
        counts, heard = {"steps": 0}, []
        with stepkeep.Checkpointer(tmp_path, every_steps=1) as checkpoints:
            callbacks = stepkeep.CallbackList([Own(), checkpoints])
            if is_first:
                callbacks.on_train_begin()
                callbacks.on_step_end(1)
                callbacks.on_step_end(2)
            else:
                assert checkpoints.restore().progress == 2
                callbacks.on_train_begin()
                checkpoints.rollback(1)
    assert heard == [(2, 2), (1, 1)]


def test_a_list_needs_no_checkpointer_and_every_member_hears_of_a_failed_hook():
    first, second = Average(fail_at=1), Average(stop_at=2)
    callbacks = stepkeep.CallbackList([first, second])
    assert callbacks.on_train_begin().step == 0
    with pytest.raises(RuntimeError):
        callbacks.on_step_end(1)
    assert callbacks.on_step_end(2).stop
    assert (first.updates, second.updates) == (1, 2)
    with pytest.raises(stepkeep.InvalidUseError, match="is not a stepkeep.Callback"):
        callbacks.add(print)


class Resetting(Average):
    def on_train_begin(self):
        self.updates = 0

    def on_train_end(self):
        self.updates = -1


@pytest.mark.parametrize("order", ORDERS)
def test_set_up_and_tear_down_spoil_neither_a_restore_nor_the_final_save(tmp_path, order):
    for last in (3, 6):
        own = Resetting()
        with (
            stepkeep.Checkpointer(tmp_path) as checkpoints,
            stepkeep.CallbackList(ORDERS[order](checkpoints, own)) as callbacks,
        ):
            if last == 6:
                checkpoints.restore()
            for step in range(callbacks.on_train_begin().step + 1, last + 1):
                callbacks.on_step_end(step)
        assert stepkeep.Reader(tmp_path).open().read("Resetting") == {"updates": last}


@pytest.mark.parametrize("order", ORDERS)
def test_a_callback_with_state_hears_of_a_failure_after_the_save_in_progress(tmp_path, order):
    class Own(Average):
        def on_failure(self):
            self.heard.append(("failed", saved_steps(tmp_path)))

    own = Own()
    with stepkeep.Checkpointer(tmp_path, every_steps=1) as checkpoints:
        callbacks = stepkeep.CallbackList(ORDERS[order](checkpoints, own))
        callbacks.on_train_begin()
        callbacks.on_step_end(1)
        callbacks.on_failure()
    assert own.heard == [("committed", 1), ("failed", [1])]


def test_every_member_hears_of_a_failure_and_those_with_state_last():
    class Plain(stepkeep.Callback):
        def on_failure(self):
            heard.append(self)
            raise ValueError(len(heard))

    class WithState(Plain, Average):
        pass

    heard, members = [], [WithState(), Plain()]
    with pytest.raises(ValueError, match="1"):
        stepkeep.CallbackList(members).on_failure()
    assert heard == members[::-1]


@pytest.mark.parametrize(
    ("error", "are_others_called"),
    [
        (ValueError("own"), True),
        (StopIteration(), True),
        (stepkeep.IoError("own"), True),
        (KeyboardInterrupt(), False),
        (SystemExit(3), False),
    ],
    ids=repr,
)
def test_a_callbacks_exception_arrives_unchanged(tmp_path, error, are_others_called):
    other = Average()
    with stepkeep.Checkpointer(tmp_path, every_steps=1) as checkpoints:
        failing = type("Failing", (Average,), {})(fail_at=1, error=error)
        callbacks = stepkeep.CallbackList([checkpoints, failing, other])
        callbacks.on_train_begin()
        with pytest.raises(type(error)) as raised:
            callbacks.on_step_end(1)
        assert raised.value is error and error.__context__ is None
        assert (raised.traceback[-1].name, raised.traceback[-1].path.name) == (
            "on_step_end",
            "test_callbacks.py",
        )
        assert other.updates == are_others_called
        callbacks.on_step_end(2)
    assert saved_steps(tmp_path) == [2]


def test_a_callback_may_call_its_own_list_and_gets_the_loops_own_objects(tmp_path):
    class Evaluator(stepkeep.Callback):
        def on_step_end(self, step):
            return callbacks.on_evaluation(step, metrics)

        def on_evaluation(self, step, given):
            return given is metrics

    metrics = {"loss": np.float32(0.5)}
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model={"w": np.zeros(2)})
        with stepkeep.CallbackList([checkpoints, Evaluator()]) as callbacks:
            callbacks.on_train_begin()
            assert callbacks.on_step_end(1).stop
        assert checkpoints.list()[0].metrics == {"loss": 0.5}


def test_the_start_is_that_of_the_first_member_to_resume_or_else_the_furthest(tmp_path):
    class Starting(stepkeep.Callback):
        def __init__(self, step, path=None):
            self.start = stepkeep.Start(step, 0, path, None, None)

        def on_train_begin(self):
            return self.start

    members = [Starting(5), Starting(9), Starting(7), Starting(2, tmp_path), Starting(3, tmp_path)]
    assert stepkeep.CallbackList(members[:3]).on_train_begin() is members[1].start
    assert stepkeep.CallbackList(members).on_train_begin() is members[3].start
