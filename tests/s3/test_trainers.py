"""Lightning and Hugging Face, with `dir` in a bucket."""

import pytest

import stepkeep

torch = pytest.importorskip("torch")
pl = pytest.importorskip("lightning.pytorch")
hf = pytest.importorskip("transformers")

from stepkeep.lightning import StepkeepCheckpoint
from stepkeep.transformers import StepkeepTrainer

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def predict_step(self, batch):
        return self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_lightning_resumes_and_loads_its_best(mirror, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loader = torch.utils.data.DataLoader(ROWS, batch_size=4)

    def fit(dir, epochs, logger=False):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": logger}
        callbacks = [StepkeepCheckpoint(dir)]
        trainer = pl.Trainer(max_epochs=epochs, callbacks=callbacks, accelerator="cpu", **quiet)
        trainer.fit(model := Model(), loader)
        return trainer, model

    fit(mirror.address, 1)
    trainer, resumed = fit(mirror.address, 2)
    assert mirror.committed() == ["step-00000002", "step-00000004"]
    assert not list(tmp_path.iterdir())
    assert torch.equal(resumed.layer.weight, fit(tmp_path / "unbroken", 2)[1].layer.weight)
    predicted = trainer.predict(Model(), loader, ckpt_path="best")
    assert torch.equal(predicted[0], resumed.layer(ROWS[:4]))

    uploader = pl.loggers.CSVLogger(tmp_path)
    uploader._log_model = True
    with pytest.raises(stepkeep.InvalidUseError, match="Turn log_model off"):
        fit(mirror.address, 3, uploader)


def test_hugging_face_resumes_with_its_config(mirror, tmp_path):
    def train(dir, stop_at=None):
        class Stop(hf.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop |= state.global_step == stop_at

        torch.manual_seed(0)
        model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
        rows = [{"input_ids": [row, 1, 2], "labels": [row, 1, 2]} for row in range(16)]
        arguments = hf.TrainingArguments(
            tmp_path / "output", max_steps=4, save_steps=2, use_cpu=True, disable_tqdm=True
        )
        trainer = StepkeepTrainer(model, arguments, train_dataset=rows, callbacks=[Stop()])
        trainer.configure_checkpoints(dir)
        trainer.train()
        return trainer

    train(mirror.address, stop_at=2)
    assert "step-00000002/config.json" in mirror.objects()
    resumed, unbroken = train(mirror.address), train(tmp_path / "unbroken")
    assert mirror.committed() == ["step-00000002", "step-00000004"]
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))

    resumed.args.push_to_hub = True
    with pytest.raises(stepkeep.InvalidUseError, match='hub_strategy="end"'):
        resumed.train()
