"""A Lightning that lacks a name which the adapter relies on is refused before it trains."""

import lightning.pytorch as pl
import lightning.pytorch.cli  # noqa: F401 - Its row applies once it is imported.
import pytest
from renaming import assert_refuses_each_rename, rename
from test_lightning import Model, fit, make_trainer

import stepkeep
from stepkeep.lightning import StepkeepCheckpoint, load_from_checkpoint
from stepkeep.lightning._names import names_for

pytestmark = pytest.mark.filterwarnings("ignore")


def test_each_name_of_the_table_is_checked():
    trainer = make_trainer([])
    assert_refuses_each_rename(names_for(trainer), trainer)


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (pl.loops._TrainingEpochLoop, "_num_ready_batches_reached"),
        (pl.loops.fetchers._PrefetchDataFetcher, "batches"),  # No fetcher exists at the start.
        (pl.loops.fit_loop, "_set_sampler_epoch"),  # Only a resume in mid-epoch calls it.
        (pl.callbacks, "BaseFinetuning"),
    ],
)
def test_a_renamed_name_is_refused_before_the_run_begins(tmp_path, monkeypatch, holder, name):
    rename(monkeypatch, holder, name)
    message = rf"Lightning {pl.__version__}, which lacks `.*\.{name}\b"
    with pytest.raises(stepkeep.InvalidUseError, match=message):
        fit(StepkeepCheckpoint(tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_load_from_checkpoint_checks_the_name_that_it_uses(tmp_path, monkeypatch):
    rename(monkeypatch, pl.core.saving, "_load_state")
    with pytest.raises(stepkeep.InvalidUseError, match="lacks .*core.saving._load_state"):
        load_from_checkpoint(Model, tmp_path)


def test_an_older_lightning_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(pl, "__version__", "2.4.0")
    with pytest.raises(stepkeep.InvalidUseError, match="Lightning 2.5 or later, and this is 2.4.0"):
        fit(StepkeepCheckpoint(tmp_path))
