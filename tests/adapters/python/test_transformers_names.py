"""A library that lacks a name which the adapter relies on is refused before the Trainer trains."""

import accelerate
import peft
import pytest
import transformers as hf
from renaming import assert_refuses_each_rename, rename
from test_transformers import lora, make, train
from test_transformers_parity import adalora
from trainer_runs import saved_steps

import stepkeep
from stepkeep.transformers._names import NAMES

pytestmark = pytest.mark.filterwarnings("ignore")


def test_each_name_of_the_table_is_checked(tmp_path):
    assert_refuses_each_rename(NAMES, make(tmp_path, model=adalora))


@pytest.mark.parametrize(
    ("library", "holder", "name"),
    [
        (hf, hf.Trainer, "_save_checkpoint"),  # StepkeepTrainer has a method of that name.
        (hf, hf.Trainer, "_total_loss_scalar"),  # It appears only once training has begun.
        (accelerate, accelerate.data_loader.DataLoaderAdapter, "_update_state_dict"),
        (peft, peft.AdaLoraModel, "rankallocator"),
    ],
)
def test_a_renamed_name_is_refused_before_the_run_begins(
    tmp_path, monkeypatch, library, holder, name
):
    rename(monkeypatch, holder, name)
    message = rf"{library.__name__} {library.__version__}, which lacks `.*\.{name}`"
    with pytest.raises(stepkeep.InvalidUseError, match=message):
        train(tmp_path, {"dir": tmp_path / "run"}, model=adalora)
    assert not (tmp_path / "run").exists()


def test_a_name_that_only_adalora_needs_does_not_stop_another_adapter(tmp_path, monkeypatch):
    rename(monkeypatch, peft.AdaLoraModel, "rankallocator")
    train(tmp_path, {}, model=lora, max_steps=1)
    assert saved_steps(tmp_path) == [1]


def test_a_method_that_another_library_has_wrapped_still_shows_its_names(tmp_path, monkeypatch):
    original = hf.Trainer._get_dataloader  # The only one that assigns `_eval_dataloaders`.
    monkeypatch.setattr(hf.Trainer, "_get_dataloader", lambda *a, **k: original(*a, **k))
    train(tmp_path, {}, max_steps=1)
    assert saved_steps(tmp_path) == [1]


def test_an_older_transformers_is_refused_by_name(tmp_path, monkeypatch):
    trainer = make(tmp_path)
    monkeypatch.setattr("transformers.__version__", "4.56.2")
    with pytest.raises(stepkeep.InvalidUseError, match="4.57 or later, and this is 4.56.2"):
        trainer.train()
