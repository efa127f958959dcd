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
