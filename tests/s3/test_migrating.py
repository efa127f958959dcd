"""`migrate` with a bucket as its destination."""

import pytest

import stepkeep
from stepkeep.migrate.__main__ import main

torch = pytest.importorskip("torch")
pytest.importorskip("safetensors")


@pytest.fixture
def source(tmp_path):
    """Steps 2 and 4, of two ranks that each have a part of the model."""
    for step in (2, 4):
        (folder := tmp_path / f"old/{step}").mkdir(parents=True)
        for rank in range(2):
            state = {"iteration": step, "module": {"weight": torch.full([3], step + rank / 2)}}
            torch.save(state, folder / f"mp_rank_{rank:02d}_model_states.pt")
    return str(tmp_path / "old")


def test_a_whole_run_arrives_and_is_not_written_over(source, mirror, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([source, mirror.address]) == 0
    assert [each.step for each in stepkeep.Reader(mirror.address).list()] == [2, 4]
    assert [each.name for each in tmp_path.iterdir()] == ["old"]
    assert main([source, mirror.address]) == 2
    assert "not empty" in capsys.readouterr().err


def test_a_job_that_lives_in_the_bucket_goes_on_from_it(mirror, tmp_path):
    old, new = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    torch.save({"model": old.state_dict(), "step": 5}, tmp_path / "old.pt")
    assert main([str(tmp_path / "old.pt"), mirror.address]) == 0
    with stepkeep.Checkpointer(mirror.address) as checkpoints:
        checkpoints.track(model=new)
        assert checkpoints.on_train_begin().step == 5
        checkpoints.on_step_end(6)
    assert torch.equal(old.weight, new.weight)
    assert [each.step for each in stepkeep.Reader(mirror.address).list()] == [5, 6]


def test_an_upload_that_is_refused_is_a_failure(source, mirror, relay, capsys):
    def read_only(exchange):
        is_read = exchange.command in ("GET", "HEAD")
        return exchange.forward() if is_read else exchange.refuse(403, "AccessDenied")

    relay.rule = read_only
    assert main([source, mirror.address]) == 1
    output = "".join(capsys.readouterr())
    assert "AccessDenied" in output and "is ready" not in output


def test_a_fault_in_the_newest_leaves_no_older_one_to_resume_from(source, mirror):
    torch.save({}, f"{source}/4/engine.pt")
    assert main([source, mirror.address]) == 1
    assert not mirror.folders()
