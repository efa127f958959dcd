"""Runs that were saved by hand-written routines go on under stepkeep."""

import copy
import dataclasses
import datetime
import enum
import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import old_routines as old
import pytest
import safetensors.torch
import torch
from launch import on_ranks
from old_routines import CONTRACTS, ROUTINES, Run

import stepkeep
from stepkeep.migrate.__main__ import main

every_routine = pytest.mark.parametrize("routine", ROUTINES, ids=lambda routine: routine.__name__)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "old run"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "runs/new"


@pytest.fixture
def migrate(new, capsys):
    def call(path, *options, status=0, to=new):
        existed = to.exists()
        result = main([str(path), str(to), *map(str, options)])
        output = "".join(capsys.readouterr())
        assert result == status, output
        assert to.exists() == (existed or status == 0)
        assert not list(to.parent.glob(".*"))
        return output

    return call


def saved_by(routine, root, steps=(2, 4), **options):
    """The folder of the last checkpoint."""
    run = Run(routine)
    return [routine(run.train_to(step), root, **options) for step in steps][-1]


def settings_for(routine):
    """One routine saves named generators, for which `Run` has no use."""
    skip = ["rng_tracker"] if routine is old.model_parallel else []
    return {"contract": CONTRACTS.get(routine), "skip": skip}


def resume(routine, folder, **settings):
    run = Run(routine, seed=7)
    with stepkeep.Checkpointer(folder, **settings_for(routine) | settings) as checkpoints:
        checkpoints.track(**run.items)
        run.start = checkpoints.on_train_begin()
        run.step = run.start.step
    return run


def steps_in(folder):
    return [manifest["step"] for manifest in manifests(folder)]


def manifests(folder):
    found = [json.loads(file.read_text()) for file in folder.glob("*/manifest.json")]
    return sorted(found, key=lambda manifest: manifest["step"])


def contents(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


def edit(file, change):
    state = torch.load(file, weights_only=False)
    change(state)
    torch.save(state, file)


@every_routine
@pytest.mark.parametrize("whole_run", [False, True], ids=["checkpoint", "run"])
def test_it_resumes_to_the_bits_of_the_unbroken_run(routine, whole_run, source, new, migrate):
    last = saved_by(routine, source)
    before = contents(source)
    assert "not carried over from" not in migrate(source if whole_run else last)
    assert contents(source) == before
    assert len({manifest["run_id"] for manifest in manifests(new)}) == 1
    assert steps_in(new) == ([2, 4] if whole_run else [4])
    assert resume(routine, new).train_to(8).bits() == Run(routine).train_to(8).bits()


def test_the_next_save_names_the_optimizers_state_and_resumes_too(source, new, migrate):
    migrate(saved_by(old.pretrained, source))
    run = Run(old.pretrained, seed=7)
    with stepkeep.Checkpointer(new, every_steps=5) as checkpoints:
        checkpoints.track(**run.items)
        run.step = checkpoints.on_train_begin().step
        checkpoints.on_step_end(run.train_to(5).step)
    assert "body.0.bias" in json.loads((new / "step-00000005/optimizer.json").read_text())["state"]
    assert resume(old.pretrained, new).train_to(8).bits() == Run(old.pretrained).train_to(8).bits()


def test_positional_state_of_other_shapes_is_refused_before_anything_changes(source, new, migrate):
    migrate(saved_by(old.pretrained, source))
    run = Run(old.pretrained, seed=7)
    run.optimizer.param_groups[0]["params"].reverse()
    before = run.bits()
    with stepkeep.Checkpointer(new) as checkpoints:
        checkpoints.track(**run.items)
        with pytest.raises(stepkeep.StateMismatchError):
            checkpoints.on_train_begin()
    assert run.bits() == before


def test_config_assets_and_ties_are_carried_over(source, new, migrate):
    output = migrate(saved_by(old.interval, source))
    start = resume(old.interval, new).start
    assert start.metadata["config"] == {"data": "corpus", "rate": 0.01, "shape": [2, 3]}
    assert (start.path / "assets/lab/arm v2/norm_stats.json").read_text() == '{"mean": 0.5}'
    stored = safetensors.torch.load_file(start.path / "model.safetensors")
    assert len(stored.keys() & {"tokens.weight", "head.weight"}) == 1
    assert "no generators" in output

    untied = old.Model()
    untied.head.weight = torch.nn.Parameter(torch.zeros(11, 6))
    with stepkeep.Checkpointer(new) as checkpoints:
        checkpoints.track(model=untied)
        checkpoints.restore()
    assert torch.equal(untied.head.weight, untied.tokens.weight)


def test_from_pretrained_opens_what_save_pretrained_wrote(source, new, migrate):
    transformers = pytest.importorskip("transformers")
    folder = saved_by(old.pretrained, source, [2])
    shutil.rmtree(folder / "model")
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(folder / "model", max_shard_size="2KB")
    migrate(source)
    opened = transformers.AutoModelForCausalLM.from_pretrained(new / "step-00000002")
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (new / "step-00000002/assets/tokenizer/vocab.json").is_file()


def test_the_contract_and_the_progress_record_still_hold(source, new, migrate):
    migrate(saved_by(old.identity, source))
    assert resume(old.identity, new).start.progress == {"step": 4, "shard": "b"}
    with pytest.raises(stepkeep.ContractMismatchError):
        resume(old.pinned_contract, new)


@pytest.mark.parametrize("routine", [old.pinned_contract, old.model_parallel])
def test_each_of_two_ranks_goes_on_with_what_it_had(routine, source, new, migrate):
    """The first has replicas with their own generators, and the second a part for each position."""
    by_rank, unbroken = [], []
    for rank in range(2):
        run = Run(routine, seed=rank).train_to(2)
        by_rank.append(old.generators())
        if routine is old.model_parallel:
            routine(run, source, position=rank)
        elif rank == 0:
            shared = copy.deepcopy(run)
        else:
            routine(shared, source, by_rank)
            for name, item in run.items.items():
                item.load_state_dict(copy.deepcopy(shared.items[name].state_dict()))
        unbroken.append(run.train_to(5).bits())
    assert "it is for 2 ranks" in migrate(source)

    def go_on(rank):
        run, is_a_part = Run(routine, seed=7), routine is old.model_parallel
        model = stepkeep.per_position(run.model) if is_a_part else run.model
        options = settings_for(routine) | {"position": rank * is_a_part}
        with stepkeep.Checkpointer(new, **options) as checkpoints:
            checkpoints.track(**run.items | {"model": model})
            run.step = checkpoints.on_train_begin().step
        return run.train_to(5).bits()

    assert on_ranks(2, go_on) == unbroken and unbroken[0] != unbroken[1]


def test_a_missing_position_is_an_error_that_names_its_file(source, migrate):
    old.model_parallel(Run(old.model_parallel).train_to(2), source, position=1)
    assert "mp_rank_00_model_states.pt is missing" in migrate(source, status=1)


def test_state_that_cannot_come_along_fails_unless_that_is_allowed(source, migrate):
    torch.save({}, saved_by(old.model_parallel, source, [2]) / "engine.pt")
    output = migrate(source, status=1)
    assert "engine.pt" in output and "--allow-incomplete" in output
    assert "engine.pt" in migrate(source, "--allow-incomplete")


@every_routine
def test_the_only_pointer_is_that_of_the_routines_own_settings(routine, source, new, migrate):
    saved_by(routine, source)
    migrate(source)
    pointers = [
        {each.name for each in run.iterdir() if each.is_file() and each.name[0] != "."}
        for run in (source, new)
    ]
    assert pointers[0] == pointers[1]


class Precision(enum.Enum):
    HALF = "half"


@dataclasses.dataclass
class Config:
    precision: Precision
    width: int


def test_a_config_of_other_classes_is_kept_as_data_and_reported(source, new, migrate):
    config = Config(Precision.HALF, 8)
    edit(saved_by(old.interval, source, [2]) / "metadata.pt", lambda s: s.update(config=config))
    assert "without their classes: test_migrate.Config, test_migrate.Precision" in migrate(source)
    assert manifests(new)[0]["metadata"]["config"] == {"precision": "half", "width": 8}


def test_named_generators_become_an_item(source, new, migrate):
    migrate(saved_by(old.model_parallel, source))
    tracker = {"model-parallel-rng": torch.zeros(16, dtype=torch.uint8)}
    with stepkeep.Checkpointer(new) as checkpoints:
        checkpoints.track(rng_tracker=tracker)
        checkpoints.restore()
    assert tracker["model-parallel-rng"].tolist() == list(range(16))


def test_tags_survive_and_the_pointer_decides_between_equal_steps(source, new, migrate):
    run = Run(old.model_parallel).train_to(2)
    old.model_parallel(run, source, "best")
    old.model_parallel(run.train_to(4), source)
    old.model_parallel(run, source, "warm")
    old.model_parallel(run, source, "cool")
    migrate(source)
    assert {m["tag"] for m in manifests(new)} == {"old-best", None, "warm", "cool"}
    assert resume(old.model_parallel, new).start.path.name == "cool"


def test_names_that_end_in_one_step_all_survive(source, new, migrate):
    run = Run(old.model_parallel).train_to(2)
    for name in ("2", "best_2", "global_step2"):
        old.model_parallel(run, source, name)
    migrate(source)
    assert {m["tag"] for m in manifests(new)} == {None, "best_2", "old-global_step2"}


@pytest.mark.parametrize(
    ("routine", "name"),
    [
        (old.interval, "metadata.pt"),
        (old.pretrained, "trainer_state.pt"),
        (old.model_parallel, "mp_rank_00_model_states.pt"),
    ],
)
def test_fields_that_a_routine_has_gained_come_along(routine, name, source, new, migrate):
    file = saved_by(routine, source, [2]) / name
    edit(file, lambda state: state.update(scaler={"scale": 2.0}, ema=torch.ones(1), unused=None))
    assert "further items: scaler, ema\n" in migrate(source)
    with stepkeep.Reader(new).open() as checkpoint:
        assert checkpoint.read("scaler") == {"scale": 2.0} and "ema" in checkpoint.info.items


def test_a_models_own_code_goes_with_its_config(source, new, migrate):
    old.write(saved_by(old.pretrained, source, [2]) / "model/modeling_mine.py", "pass")
    migrate(source)
    assert (new / "step-00000002/modeling_mine.py").read_text() == "pass"


def test_a_config_may_hold_versions_dates_and_any_numpy_number(source, new, migrate):
    began = datetime.datetime(2025, 1, 2, tzinfo=datetime.UTC)
    config = {"torch": torch.__version__, "began": began, "rate": np.float16(0.5)}
    config["labels"] = np.array(["cat", "dog"])
    edit(saved_by(old.interval, source, [2]) / "metadata.pt", lambda s: s.update(config=config))
    migrate(source)
    assert manifests(new)[0]["metadata"]["config"] == {
        "torch": torch.__version__,
        "began": "2025-01-02 00:00:00+00:00",
        "rate": 0.5,
        "labels": ["cat", "dog"],
    }


def test_a_save_without_optimizer_and_frozen_parameters_resumes_with_those_skipped(
    source, new, migrate
):
    def trim(state):
        del state["optimizer"], state["module"]["module.body.0.weight"]

    edit(saved_by(old.model_parallel, source, [2]) / "mp_rank_00_model_states.pt", trim)
    assert "no optimizer" in migrate(source, "--trainable-only")
    run = Run(old.model_parallel)
    run.model.body[0].weight.requires_grad_(False)
    with stepkeep.Checkpointer(new) as checkpoints:
        checkpoints.track(**run.items)
        assert checkpoints.restore(skip=["optimizer"], trainable_only=True).step == 2
    assert run.bits()["head.weight"] == Run(old.model_parallel).train_to(2).bits()["head.weight"]


def test_older_checkpoints_keep_their_distance_from_the_users_epoch(source, new, migrate):
    saved_by(old.model_parallel, source)
    for step in (2, 4):
        file = source / f"{step}/mp_rank_00_model_states.pt"
        edit(file, lambda state, epoch=step // 2 - 1: state.update(epoch=epoch))
    assert "--epoch: 2 if" in migrate(source, status=2)
    migrate(source, "--epoch", 2)
    assert [manifest["epoch"] for manifest in manifests(new)] == [1, 2]


def test_the_user_says_the_step_where_the_optimizer_has_no_count(source, new, migrate):
    saved_by(old.interval, source)
    edit(source / "3/optimizer.pt", lambda state: state["state"].clear())
    assert "may be 3 or 4. Give the number as --step" in migrate(source, status=2)
    assert "holds 3 or 4 updates" in migrate(source, "--step", 5, status=2)
    migrate(source, "--step", 3)
    assert steps_in(new) == [1, 3]


def test_a_progress_record_without_a_step_needs_one_from_the_user(source, new, migrate):
    last = saved_by(old.identity, source, progress={"shard": "b"})
    assert "name the one checkpoint" in migrate(source, "--step", 4, status=2)
    assert "its optimizer has counted 4" in migrate(last, status=2)
    assert "count from 0" in migrate(last, "--step", -1, status=2)
    migrate(last, "--step", 4)
    assert resume(old.identity, new).step == 4


def test_a_step_that_contradicts_the_files_is_refused(source, migrate):
    assert "holds 4 updates" in migrate(saved_by(old.pretrained, source), "--step", 5, status=2)


@pytest.mark.parametrize(
    ("routine", "pointer", "text"),
    [
        (old.pretrained, "latest_checkpoint.txt", "\ufeff  checkpoint-00000002 \r\n"),
        (old.pretrained, "latest_checkpoint.txt", "/moved/since/checkpoint-00000002/\n"),
        (old.model_parallel, "latest_checkpointed_iteration.txt", "\ufeff2\r\n"),
        (old.pinned_contract, "current.json", '\ufeff{"directory": "step-00000002"}\r\n'),
    ],
)
def test_a_pointer_as_users_leave_it_decides_where_to_resume(
    routine, pointer, text, source, new, migrate
):
    saved_by(routine, source)
    (source / pointer).write_bytes(text.encode())
    assert "pointer names the older" in migrate(source)
    assert steps_in(new) == [2]


@pytest.mark.parametrize("text", ["checkpoint-00000009", "", "..", "\x1b[2J"])
def test_a_pointer_to_nothing_is_an_error_that_names_it(text, source, migrate):
    saved_by(old.pretrained, source)
    (source / "latest_checkpoint.txt").write_text(text)
    output = migrate(source, status=2)
    assert "latest_checkpoint.txt" in output and "\x1b" not in output


@every_routine
def test_staging_folders_logs_and_links_are_left_out(routine, source, new, migrate, tmp_path):
    last = saved_by(routine, source)
    later = saved_by(routine, tmp_path / "later", [6])
    for name in (f"tmp_{later.name}", f".{later.name}.abc", f"{later.name}.tmp"):
        shutil.copytree(later, source / name)
    (source / "logs").mkdir()
    (source / "newest").symlink_to(last.name)
    assert migrate(source).count("no finished checkpoint") == 4
    assert steps_in(new) == [2, 4]


def test_a_torn_save_beside_the_pointers_is_left_out(source, new, migrate):
    torn = saved_by(old.model_parallel, source) / "mp_rank_00_model_states.pt"
    os.truncate(torn, 2000)
    (source / "latest_checkpointed_iteration.txt").write_text("2")
    assert f"left out: {torn} is damaged" in migrate(source)
    assert steps_in(new) == [2]


def test_torn_weights_behind_the_pointers_are_left_out(source, new, migrate):
    saved_by(old.pretrained, source)
    cut_short(torn := source / "checkpoint-00000002/model/model-00001-of-00002.safetensors")
    assert f"left out: {torn} is damaged" in migrate(source)
    assert steps_in(new) == [4]


def flip_a_bit(file):
    """In a tensor's bytes, where no parser would notice."""
    data = bytearray(file.read_bytes())
    at = -2
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            at = data.index(archive.read(f"{file.stem}/data/1"))
    data[at] ^= 1
    file.write_bytes(data)


def cut_short(file):
    os.truncate(file, file.stat().st_size - 9)


@pytest.mark.parametrize(
    ("routine", "name", "damage", "message"),
    [
        (old.interval, "optimizer.pt", flip_a_bit, "CRC"),
        (old.interval, "optimizer.pt", os.remove, "missing"),
        (old.interval, "model.safetensors", cut_short, "damaged"),
        (old.interval, "metadata.pt", lambda file: torch.save([1], file), "a list"),
        (old.pretrained, "model/model-00002-of-00002.safetensors", os.remove, "missing"),
        (old.pretrained, "state_summary.json", lambda file: old.write(file, {"step": 3}), "step 3"),
        (old.pretrained, "state_summary.json", lambda f: f.write_text("[" * 10**6), "damaged"),
        (old.model_parallel, "mp_rank_00_model_states.pt", lambda f: torch.save({}, f), "lacks"),
        (old.pinned_contract, "training_state.pt", cut_short, "bytes, but was saved with"),
        (old.pinned_contract, "training_state.pt", flip_a_bit, "SHA-256"),
        (old.pinned_contract, "COMPLETE.json", os.remove, "missing"),
        (old.identity, "model.safetensors", flip_a_bit, "SHA-256"),
        (old.identity, "progress.json", cut_short, "SHA-256"),
        (old.identity, "complete.json", lambda file: old.write(file, {"files": {}}), "not list"),
    ],
)
def test_damage_names_its_file_and_leaves_no_run(routine, name, damage, message, source, migrate):
    file = saved_by(routine, source) / name
    damage(file)
    output = migrate(source, status=1)
    assert str(file) in output and message in output


def test_nan_in_the_newest_is_reported_and_a_mask_of_infinities_is_not(source, new, migrate):
    saved_by(old.model_parallel, source)
    for step, number in ((2, -torch.inf), (4, torch.nan)):
        file = source / f"{step}/mp_rank_00_model_states.pt"
        edit(file, lambda state, n=number: state["module"]["module.body.1.running_mean"].fill_(n))
    assert "NaN" in migrate(source)
    assert [manifest["unhealthy"] is None for manifest in manifests(new)] == [True, False]


def test_an_index_that_leads_out_of_its_folder_is_refused(source, migrate):
    index = saved_by(old.pretrained, source) / "model/model.safetensors.index.json"
    old.write(index, {"weight_map": {"a": "../../other.safetensors"}})
    assert "outside its folder" in migrate(source, status=1)


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_pickle_that_would_run_code_is_refused(is_archive, source, migrate, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    file = saved_by(old.interval, source) / "metadata.pt"
    state = {"global_step": 3, "config": MakesAFolder()}
    torch.save(state, file, _use_new_zipfile_serialization=is_archive)
    assert f"{file} was not loaded, as it would run os.makedirs" in migrate(source, status=1)
    assert not (tmp_path / "ran").exists()


def test_a_destination_in_the_source_or_in_use_is_refused(source, new, migrate, tmp_path):
    saved_by(old.interval, source)
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    for inner in (source, source / "new", tmp_path / "link/a"):
        assert "inside" in migrate(source, status=2, to=inner)
    assert contents(source) == before

    new.mkdir(parents=True)
    migrate(source)
    before = contents(new)
    assert "not empty" in migrate(source, status=2)
    assert contents(new) == before


def test_the_environment_of_a_training_job_has_no_say(source, new, migrate, tmp_path, monkeypatch):
    saved_by(old.pretrained, source)
    migrate(source, to=(other := tmp_path / "runs/other"))
    before, overrides = contents(other), f"dir={other};keep_last=1;skip=optimizer"
    monkeypatch.setenv("STEPKEEP_SET", overrides)
    monkeypatch.setenv("STEPKEEP_REHEARSAL", f"1:{other}")
    migrate(source)
    assert contents(other) == before and steps_in(new) == [2, 4]
    assert "optimizer" in stepkeep.Reader(new).open().info.items
    assert os.environ["STEPKEEP_SET"] == overrides


def test_an_address_is_never_taken_for_a_folders_name(source, tmp_path, monkeypatch, capsys):
    saved_by(old.pretrained, source)
    monkeypatch.chdir(tmp_path)
    assert main([str(source), "gs://bucket/run"]) == main(["s3://bucket/old.pt", "new"]) == 2
    assert "download it" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_the_printed_skip_resumes_without_the_further_items(source, new, migrate):
    file = saved_by(old.model_parallel, source, [2]) / "mp_rank_00_model_states.pt"
    edit(file, lambda state: state.update(ema=torch.ones(1)))
    skip = json.loads(migrate(source).rpartition("skip=")[2])
    items = stepkeep.Reader(new).open().info.items
    assert set(items) == {"model", "optimizer", "scheduler", "rng", *skip}
    assert resume(old.model_parallel, new, skip=skip).step == 2


def test_what_is_no_old_run_is_refused(source, migrate):
    assert "no folder" in migrate(source, status=2)
    source.mkdir()
    assert "known layout" in migrate(source, status=2)


def test_it_runs_as_a_module_with_relative_paths(source):
    last = saved_by(old.identity, source)
    command = [sys.executable, "-m", "stepkeep.migrate", ".", "../../new/"]
    result = subprocess.run(command, cwd=last, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert steps_in(source.parent / "new") == [4]
