"""Whole programs: imports, exits, forks and signals."""

import signal
import subprocess
import sys
import textwrap

import pytest
from conftest import ROOT

import stepkeep

PRELUDE = """
import os, signal, sys
import stepkeep
"""


def run(folder, program):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result


def verified_steps(folder):
    checkpoints = stepkeep.Checkpointer(folder)
    for info in checkpoints.list():
        checkpoints.verify(info.path)
    return [info.step for info in checkpoints.list()]


def test_plain_state_needs_neither_torch_nor_numpy(tmp_path):
    program = """
        with stepkeep.Checkpointer("run") as checkpoints:
            checkpoints.track(state={"a": (1, 2)})
            checkpoints.save(1)
            checkpoints.restore()
        assert not {"torch", "numpy"} & sys.modules.keys()
        """
    assert run(tmp_path, program).stderr == ""


def test_warnings_are_seen_without_any_logging_set_up(tmp_path):
    program = """
        with stepkeep.Checkpointer("run") as checkpoints:
            checkpoints.track(state={})
            checkpoints.save(1)
            newest = checkpoints.save(2)
            checkpoints.wait()
            (newest / "state.json").unlink()
            checkpoints.restore()
        """
    (line,) = run(tmp_path, program).stderr.splitlines()
    assert "fell back from step 2" in line


def test_a_save_in_flight_at_exit_is_finished(tmp_path):
    program = """
        import numpy
        checkpoints = stepkeep.Checkpointer("run")
        checkpoints.track(table=numpy.ones(1 << 23))
        checkpoints.save(1)
        """
    assert run(tmp_path, program).stderr == ""
    assert verified_steps(tmp_path / "run") == [1]


@pytest.mark.parametrize("quiet", [False, True])
def test_a_save_that_fails_at_exit_is_reported(tmp_path, quiet):
    program = f"""
        import numpy, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        checkpoints = stepkeep.Checkpointer("run", quiet={quiet})
        checkpoints.track(table=numpy.ones(1 << 20))
        try:
            checkpoints.save(1)
        except stepkeep.IoError as error:  # The writer may be that quick.
            print(error, file=sys.stderr)
        """
    assert "File too large" in run(tmp_path, program).stderr
    assert verified_steps(tmp_path / "run") == []


@pytest.mark.parametrize("waits_for_gil", [False, True])
def test_a_daemon_thread_that_follows_a_run_does_not_spoil_the_exit(tmp_path, waits_for_gil):
    program = f"""
        import atexit, ctypes, threading, time, types

        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        sys.modules["slow"] = types.ModuleType("slow")
        sys.modules["slow"].part = SlowToGo()
        threading.Thread(target=list, args=[stepkeep.Reader("run").follow()], daemon=True).start()
        time.sleep(0.1)
        if {waits_for_gil}:
            sys.setswitchinterval(1)
            atexit.register(ctypes.PyDLL(None).usleep, 200_000)  # It keeps the GIL.
        """
    assert run(tmp_path, program).stderr == ""


def test_a_forked_worker_that_exits_leaves_the_parents_save_alone(tmp_path):
    program = """
        import numpy
        checkpoints = stepkeep.Checkpointer("run")
        checkpoints.track(table=numpy.ones(1 << 23))
        checkpoints.save(1)
        if os.fork() == 0:
            try:
                checkpoints.wait()
            except stepkeep.InvalidUseError:
                sys.exit(0)
            sys.exit(1)
        assert os.wait()[1] == 0
        checkpoints.save(2)
        checkpoints.close()
        """
    run(tmp_path, program)
    assert verified_steps(tmp_path / "run") == [1, 2]


def test_ctrl_c_ends_a_wait_and_the_save_goes_on(tmp_path):
    program = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def write(folder):
            with open(folder / "slow-to-hash", "w") as file:
                file.truncate(1 << 30)
            signal.setitimer(signal.ITIMER_REAL, 0.1)

        checkpoints = stepkeep.Checkpointer("run", mode="sync")
        checkpoints.track(state={})
        checkpoints.track_writer("files", write)
        try:
            checkpoints.save(1)
        except KeyboardInterrupt:
            print("interrupted with", len(checkpoints.list()))
        checkpoints.wait()
        """
    assert run(tmp_path, program).stdout == "interrupted with 0\n"
    assert verified_steps(tmp_path / "run") == [1]


def test_sigint_stops_the_run_if_it_is_listed_and_interrupts_again_afterwards(tmp_path):
    program = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with stepkeep.Checkpointer("run", signals=[signal.SIGINT], every_steps=1) as checkpoints:
            checkpoints.track(state={})
            checkpoints.on_train_begin()
            assert not checkpoints.on_step_end(1).stop
            signal.raise_signal(signal.SIGINT)
            assert checkpoints.on_step_end(2).stop
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print("interrupted")
        """
    assert run(tmp_path, program).stdout == "interrupted\n"
    assert verified_steps(tmp_path / "run") == [1, 2]


def test_a_hail_of_exceptions_from_signals_is_never_lost_and_never_costs_a_tensor(tmp_path):
    program = """
        import numpy, random, safetensors.numpy
        chance = random.Random(0)
        armed, thrown, caught = False, 0, 0
        # A virtual machine may take 10 microseconds to deliver a signal, and then does little else.
        shortest = 1e-5 if os.environ.get("STEPKEEP_LONG_TESTS") else 4e-5

        def throw(*_):
            global thrown
            if armed:
                thrown = 1
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, throw)
        checkpoints = stepkeep.Checkpointer("run", quiet=True)
        items = {f"item{n}": {"a": numpy.ones(1), "b": numpy.ones(2)} for n in range(8)}
        checkpoints.track(**items)
        checkpoints.add_listener(id)
        checkpoints.save(0)
        for step in range(1, 400):
            checkpoints.wait()
            thrown = 0
            try:
                try:
                    armed = True
                    again = chance.choice([0, shortest, 3 * shortest])
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 3e-3), again)
                    checkpoints.save(step)
                finally:
                    armed = False
            except KeyboardInterrupt:
                thrown, caught = 0, caught + 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not thrown

        checkpoints.save(400)
        checkpoints.wait()
        assert caught > 0
        for info in checkpoints.list():
            for name in items:
                assert len(safetensors.numpy.load_file(info.path / f"{name}.safetensors")) == 2
        """
    assert run(tmp_path, program).stderr == ""


def test_the_sample_ends_with_the_same_weights_after_a_kill_and_a_stop(tmp_path):
    def start(folder):
        command = [sys.executable, ROOT / "samples/train_torch/train.py", "--steps", "1000"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*command, "--dir", tmp_path / folder], **pipes)

    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 0)):
        with start("broken") as process:
            next(line for line in process.stderr if "committed" in line)
            process.send_signal(number)
            assert "step 1000" not in process.communicate()[0]
        assert process.returncode == status
    resumed, unbroken = (start(folder).communicate()[0] for folder in ("broken", "unbroken"))
    assert resumed == unbroken and unbroken.startswith("step 1000 weights ")
