"""What the Trainer's arguments and an adapter's settings decide, where a slip would be silent."""

import peft
import pytest
import torch
import transformers

import stepkeep
from stepkeep.transformers import StepkeepTrainer


class Regression(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


class Scored(StepkeepTrainer):
    def evaluate(self, *_, **__):
        return {"eval_score": [1, 9, 5, 4][self.state.global_step - 1]}


def train(run, arguments, **settings):
    given = {"max_steps": 4, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1} | arguments
    args = transformers.TrainingArguments(run, use_cpu=True, report_to=[], **given)
    data = [{"x": torch.ones(2)}] * 8
    trainer = Scored(Regression(2, 1), args, train_dataset=data, eval_dataset=data)
    trainer.configure_checkpoints(**settings)
    trainer.train()
    return [each.step for each in stepkeep.Reader(run).list()]


@pytest.mark.parametrize(("greater", "kept"), [(True, [2, 4]), (False, [1, 4])])
def test_greater_is_better_is_a_mode(tmp_path, greater, kept):
    arguments = {"greater_is_better": greater, "save_total_limit": 1}
    assert train(tmp_path, arguments, best_metric="eval_score") == kept


def test_but_not_for_another_metric_than_the_trainers(tmp_path):
    with pytest.raises(stepkeep.InvalidSettingError, match="best_mode"):
        train(tmp_path, {"metric_for_best_model": "loss"}, best_metric="eval_score")


@pytest.mark.parametrize("is_from_outside", [False, True])
def test_the_best_stays_under_any_rule_that_prunes(tmp_path, monkeypatch, is_from_outside):
    rule = {"keep_every_seconds": "9999d"}
    if is_from_outside:
        monkeypatch.setenv("STEPKEEP_SET", f"keep_every_seconds={rule.pop('keep_every_seconds')}")
    assert train(tmp_path, {"metric_for_best_model": "score"}, **rule) == [1, 2, 4]


def adapted(name="default", **settings):
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(4, 4))
    return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], **settings), name)


def load(tmp_path, model, source, accepted=(), **options):
    with stepkeep.Checkpointer(tmp_path / "other", accept_changes=accepted) as checkpoints:
        checkpoints.track(model=model)
        return checkpoints.load_weights(tmp_path / source, **options)


@pytest.mark.parametrize("change", [{"lora_alpha": 32}, {"use_rslora": True}])
@pytest.mark.parametrize(
    ("source", "name", "options"),
    [
        ("run", "default", {}),
        ("run", "other", {"rename": {"*.default.weight": "*.other.weight"}}),
        (
            "peft/adapter_model.safetensors",
            "default",
            {"rename": {"*.weight": "*.default.weight"}, "strict": False},
        ),
    ],
)
def test_an_adapter_loads_only_with_its_own_settings(tmp_path, change, source, name, options):
    trained = adapted(**change)
    trained.save_pretrained(tmp_path / "peft")
    with stepkeep.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.track(model=trained)
        checkpoints.save(1)
    assert load(tmp_path, adapted(name, lora_dropout=0.5, **change), source, **options).unused == []
    with pytest.raises(stepkeep.ContractMismatchError, match=next(iter(change))):
        load(tmp_path, adapted(name), source, **options)
    assert load(tmp_path, adapted(name), source, ["model.adapters"], **options).unused == []
