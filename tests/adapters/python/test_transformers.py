"""StepkeepTrainer with the real Hugging Face Trainer, on tiny models that are built here."""

import random
import signal
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers as hf
from torch.utils import data
from trainer_runs import (
    WARNINGS_ARE_ERRORS,
    Acting,
    checkpoints,
    damage,
    end_workers,
    exit_code_of,
    files_in,
    import_deepspeed,
    observed,
    same_weights,
    saved_steps,
    send,
    signal_own_job,
)

import stepkeep
from stepkeep.transformers import StepkeepTrainer

pytestmark = pytest.mark.filterwarnings("ignore", *WARNINGS_ARE_ERRORS)
hf.logging.disable_progress_bar()
import_deepspeed()

WORDS = ["[PAD]", "[MASK]", *"abcdefghijklmn"]
# Nine batches, of which two make an update: each epoch has five steps, and the last is short.
ROWS = [
    {"input_ids": random.Random(row).choices(range(2, len(WORDS)), k=4 + row % 3)}
    for row in range(17)
]


def make_tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", mask_token="[MASK]")


TOKENIZER = make_tokenizer()
CAUSAL = hf.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
MASKING = hf.DataCollatorForLanguageModeling(TOKENIZER, mlm_probability=0.7)


def gpt2():
    sizes = {"vocab_size": len(WORDS), "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))


def bert():
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=len(WORDS), **sizes))


def t5():
    sizes = {
        "vocab_size": len(WORDS),
        "d_model": 8,
        "d_kv": 4,
        "d_ff": 8,
        "num_layers": 1,
        "num_heads": 2,
    }
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0))


def base_model():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return gpt2()


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, modules_to_save=["ln_f"])
    return peft.get_peft_model(base_model(), config)


def p_tuning():
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    return peft.get_peft_model(base_model(), config)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS[:16])


class Seq2Seq(StepkeepTrainer, hf.Seq2SeqTrainer):
    pass


class OwnGenerator(StepkeepTrainer):
    def get_train_dataloader(self):
        generator = torch.Generator().manual_seed(3)
        return data.DataLoader(ROWS, 2, shuffle=True, collate_fn=CAUSAL, generator=generator)


class Wrapped(OwnGenerator):
    def get_train_dataloader(self):
        return stepkeep.ResumableLoader(super().get_train_dataloader())


SCORES = {2: 0.9, 4: 0.2, 6: 0.5, 8: 0.7}  # The loss that Scripted reports at each step.


class Scripted(StepkeepTrainer):
    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_loss"] = SCORES.get(self.state.global_step, 1.0)
        return output


class Act(Acting, hf.TrainerCallback):
    pass


class Watcher(hf.TrainerCallback):
    steps = observed(int)

    def on_train_begin(self, *_, **__):
        torch.rand(())

    on_epoch_begin = on_train_begin

    def on_step_end(self, *_, **__):
        self.steps += 1


def make(
    folder, *callbacks, kind=StepkeepTrainer, model=gpt2, collator=CAUSAL, rows=ROWS, init=0, **args
):
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "eval_strategy": "epoch",
        "logging_steps": 3,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    hf.set_seed(init)
    trainer = kind(
        model=model(),
        args=hf.Seq2SeqTrainingArguments(str(folder), **defaults | args),
        data_collator=collator,
        train_dataset=rows,
        eval_dataset=ROWS[:4],
        processing_class=TOKENIZER,
        callbacks=[watcher := Watcher(), *callbacks],
    )
    trainer.remove_callback(hf.PrinterCallback)
    trainer.watcher = watcher
    return trainer


def train(folder, settings, *callbacks, **options):
    trainer = make(folder, *callbacks, **options)
    trainer.configure_checkpoints(**settings)
    trainer.train()
    end_workers()
    return trainer


def history(trainer):
    keys = ("step", "epoch", "loss", "eval_loss", "learning_rate", "train_loss", "total_flos")
    return [[line.get(key) for key in keys] for line in trainer.state.log_history]


def assert_continues(resumed, unbroken):
    assert same_weights(resumed.model, unbroken.model)
    assert history(resumed) == history(unbroken)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trainer = make(tmp_path_factory.mktemp("stock"), kind=hf.Trainer, save_strategy="no")
    trainer.train()
    return trainer


PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
}
BY_LENGTH = (
    {"group_by_length": True}
    if hasattr(hf.TrainingArguments, "group_by_length")
    else {"train_sampling_strategy": "group_by_length"}
)
SITUATIONS = {
    "a plateau at each epoch's end": dict(PLATEAU, eval_on_start=True),
    "a plateau in mid-epoch": dict(PLATEAU, eval_strategy="steps", eval_steps=2),
    "a collator that masks at random": {"model": bert, "collator": MASKING},
    "workers that mask at random": {
        "model": bert,
        "collator": MASKING,
        "dataloader_num_workers": 1,
        "eval_strategy": "no",
    },
    "persistent workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "batches grouped by length": BY_LENGTH,
    "a stream that runs out": {"rows": Stream(), "max_steps": 10},
    "a loader with a generator": {"kind": OwnGenerator},
    "a ResumableLoader": {"kind": Wrapped},
    "a Seq2SeqTrainer": {"kind": Seq2Seq, "model": t5, "predict_with_generate": True},
    "LoRA": {"model": lora},
    "a prompt encoder": {"model": p_tuning},
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_resume_from_any_step_gives_the_bits_of_an_unbroken_run(tmp_path, situation):
    options = SITUATIONS[situation]
    whole = train(tmp_path / "whole", {"every_steps": 1}, **options)
    assert saved_steps(tmp_path / "whole") == list(range(1, 11))
    for found in checkpoints(tmp_path / "whole")[:7]:
        resumed = train(tmp_path / str(found.step), {"init_from": found.path}, init=1, **options)
        assert resumed.watcher.steps == 10 - found.step
        assert_continues(resumed, whole)


@pytest.mark.parametrize("mode", ["async", "sync", "overlap"])
def test_saving_changes_nothing_and_writes_no_pickle(tmp_path, unbroken, mode):
    run = tmp_path / "run"
    assert_continues(train(run, {"every_steps": 3, "at_steps": [0], "mode": mode}), unbroken)
    assert saved_steps(run) == [0, 3, 6, 9, 10]
    assert {path.suffix for path in files_in(run)} == {".json", ".safetensors", ""}
    for step in (0, 6):
        settings = {"init_from": run / f"step-{step:08d}"}
        assert_continues(train(tmp_path / str(step), settings, init=1), unbroken)


@pytest.mark.parametrize(
    ("hook", "count", "last_saved"),
    [
        ("on_substep_end", 6, 6),  # In mid-epoch, between two micro-batches.
        ("on_step_end", 5, 4),  # After an epoch's last update.
        ("on_prediction_step", 1, 4),
        ("on_evaluate", 1, 4),
        ("on_epoch_begin", 2, 5),
    ],
)
def test_a_killed_run_resumes(tmp_path, unbroken, hook, count, last_saved):
    settings = {"every_steps": 1, "keep_last": 2, "mode": "sync"}
    kill = Act(hook, count, send(signal.SIGKILL))
    assert exit_code_of(lambda: train(tmp_path, settings, kill)) == -signal.SIGKILL
    assert saved_steps(tmp_path) == [last_saved - 1, last_saved]
    assert_continues(train(tmp_path, settings, init=1), unbroken)


@pytest.mark.parametrize(
    ("hook", "count", "stops_at"), [("on_substep_end", 3, 3), ("on_prediction_step", 1, 5)]
)
def test_sigterm_stops_at_the_end_of_the_step_and_is_no_finish(
    tmp_path, unbroken, hook, count, stops_at
):
    settings = {"signals": ["SIGTERM"], "export": "bf16"}

    def preempted():
        trainer = train(tmp_path, settings, Act(hook, count, send(signal.SIGTERM)))
        assert trainer.stopped and trainer.state.global_step == stops_at
        send(signal.SIGTERM)()

    assert exit_code_of(preempted) == -signal.SIGTERM  # The default handler is back.
    assert saved_steps(tmp_path) == [stops_at]
    assert not (tmp_path / "exports").exists()
    resumed = train(tmp_path, settings, init=1)
    assert_continues(resumed, unbroken)
    assert not resumed.stopped and (tmp_path / "exports").exists()


@pytest.mark.parametrize(("hook", "stops_at"), [("on_substep_end", 1), ("on_prediction_step", 5)])
def test_sigterm_to_the_workers_too_still_ends_in_a_save(tmp_path, hook, stops_at):
    def preempted():
        options = {"dataloader_num_workers": 1, "per_device_eval_batch_size": 1}
        train(tmp_path, {"signals": ["SIGTERM"]}, Act(hook, 1, signal_own_job()), **options)

    assert exit_code_of(preempted) == 0
    assert saved_steps(tmp_path) == [stops_at]


def test_a_run_that_is_always_out_of_time_advances_by_a_step_each_time(tmp_path, unbroken):
    trainer = make(tmp_path)
    trainer.configure_checkpoints(stop_after_seconds=1e-6)
    assert [trainer.train().global_step for _ in range(10)] == list(range(1, 11))
    assert_continues(trainer, unbroken)


def test_a_damaged_checkpoint_is_passed_over(tmp_path, unbroken):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, {"every_steps": 3}, Act("on_step_end", 8, lambda: 1 / 0))
    assert saved_steps(tmp_path) == [3, 6]
    damage(tmp_path / "step-00000006")
    resumed = train(tmp_path, {}, init=1)
    assert resumed.watcher.steps == 7
    assert_continues(resumed, unbroken)


def test_a_finished_run_does_nothing_until_it_is_given_longer(tmp_path):
    options = {"lr_scheduler_type": "constant", "eval_strategy": "no"}
    finished = train(tmp_path / "run", {}, max_steps=7, **options)
    files = files_in(tmp_path)
    with pytest.warns(UserWarning, match="had finished at step 7"):
        again = train(tmp_path / "run", {}, max_steps=7, init=1, **options)
    assert again.watcher.steps == 0 and files_in(tmp_path) == files
    assert_continues(again, finished)
    longer = train(tmp_path / "run", {}, max_steps=12, init=1, **options)
    assert_continues(longer, train(tmp_path / "whole", {}, max_steps=12, **options))


EVERY_OTHER = {"kind": Scripted, "eval_strategy": "steps", "eval_steps": 2}


def test_early_stopping_keeps_its_count_and_its_verdict_until_its_patience_is_raised(tmp_path):
    def run(steps, patience=2):
        early = hf.EarlyStoppingCallback(early_stopping_patience=patience)
        return train(
            tmp_path, {}, early, max_steps=steps, metric_for_best_model="loss", **EVERY_OTHER
        )

    run(6)
    assert run(20).state.global_step == 8
    with pytest.warns(UserWarning, match="had finished"):
        assert run(20).watcher.steps == 0
    with pytest.raises(stepkeep.ContractMismatchError, match="max_steps.*early_stopping_patience"):
        run(30)
    assert run(30, patience=4).state.global_step == 12


def test_a_callback_gets_its_state_back_and_keeps_what_it_does_not_export(tmp_path):
    class Counter(hf.TrainerCallback, hf.trainer_callback.ExportableState):
        def __init__(self, sink):
            self.sink, self.count = sink, 0

        def on_step_end(self, *_, **__):
            self.count += 1
            self.sink(self.count)

        def state(self):
            return {"args": {}, "attributes": {"count": self.count}}

    train(tmp_path, {}, Counter([].append), max_steps=2)
    counts = []
    train(tmp_path, {}, Counter(counts.append), max_steps=4)
    assert counts == [3, 4]


@pytest.mark.parametrize("model", [gpt2, lora])
def test_the_best_is_saved_though_not_due_and_loaded_at_the_end(tmp_path, model):
    options = dict(model=model, lr_scheduler_type="constant", **EVERY_OTHER)
    at_four = train(tmp_path / "four", {}, max_steps=4, **options)
    run, settings = tmp_path / "run", {"every_steps": 3, "name": "checkpoint-{step}"}
    options |= {"load_best_model_at_end": True, "save_total_limit": 1}
    for expectation in nullcontext(), pytest.warns(UserWarning, match="had finished"):
        with expectation:
            trainer = train(run, settings, **options)
        assert saved_steps(run) == [4, 10]
        assert same_weights(trainer.model, at_four.model)
        assert trainer.state.best_model_checkpoint == str(run / "checkpoint-4")


def test_a_best_that_has_shed_its_training_state_is_loaded_at_the_end(tmp_path):
    options = dict(lr_scheduler_type="constant", **EVERY_OTHER)
    at_four = train(tmp_path / "four", {}, max_steps=4, **options)
    run, settings = tmp_path / "run", {"every_steps": 2, "keep_full_last": 2}
    trainer = train(run, settings, load_best_model_at_end=True, **options)
    assert [each.step for each in stepkeep.Reader(run).list() if each.shed] == [2, 4, 6]
    assert same_weights(trainer.model, at_four.model)


@pytest.mark.parametrize(
    ("metric", "settings", "best"),
    [
        ("loss", {}, 2),
        ("loss", {"best_metric": "eval_loss"}, 2),
        (None, {"best_metric": "eval_loss"}, 2),
        ("loss", {"best_mode": "min"}, 4),
        ("samples_per_second", {"best_metric": "eval_loss"}, 4),
    ],
)
def test_greater_is_better_holds_for_the_metric_that_it_is_about(tmp_path, metric, settings, best):
    options = {"metric_for_best_model": metric, "greater_is_better": True, "max_steps": 6}
    train(tmp_path, settings | {"keep_best": 1}, **options, **EVERY_OTHER)
    assert saved_steps(tmp_path) == [best, 6]


@pytest.mark.parametrize("strategy", ["epoch", "no"])
def test_a_misspelt_best_metric_is_warned_of(tmp_path, caplog, strategy):
    settings = {"best_metric": "accuracy", "best_mode": "max"}
    train(tmp_path, settings, eval_strategy=strategy, max_steps=3)
    assert "'accuracy' has not been reported" in caplog.text


def test_a_stopped_run_keeps_its_last_weights(tmp_path):
    stop = Act("on_step_end", 7, send(signal.SIGUSR1))
    options = dict(lr_scheduler_type="constant", **EVERY_OTHER)
    stopped = train(
        tmp_path, {"signals": ["SIGUSR1"]}, stop, load_best_model_at_end=True, **options
    )
    assert saved_steps(tmp_path) == [2, 4, 7]
    assert same_weights(stopped.model, train(tmp_path / "7", {}, max_steps=7, **options).model)


def test_a_metric_belongs_only_to_the_step_that_logged_it(tmp_path):
    train(tmp_path, {"every_steps": 1})
    saved = checkpoints(tmp_path)
    assert [found.step for found in saved if "eval_loss" in found.metrics] == [5, 10]
    assert [found.step for found in saved if "loss" in found.metrics] == [3, 6, 9]


@pytest.mark.parametrize(
    ("arguments", "settings", "steps"),
    [
        ({"save_steps": 3, "save_total_limit": 3}, {}, [6, 9, 10]),
        ({"save_strategy": "epoch"}, {"at_steps": [2]}, [2, 5, 10]),
        (dict(save_strategy="best", metric_for_best_model="loss", **EVERY_OTHER), {}, [2, 4, 10]),
        ({"save_strategy": "no"}, {"every_epochs": 1}, [5, 10]),
        ({}, {"every_steps": 4, "save_final": False}, [4, 8]),
    ],
)
def test_what_the_arguments_ask_for_is_saved_by_stepkeep(tmp_path, arguments, settings, steps):
    train(tmp_path, settings, **arguments)
    folders = sorted(path.name for path in tmp_path.iterdir() if path.is_dir())
    assert folders == [f"step-{step:08d}" for step in steps]


@pytest.mark.parametrize(("every_steps", "interval"), [(4, 0), (None, 500)])
def test_only_a_trigger_that_is_on_ends_the_default_interval(tmp_path, every_steps, interval):
    assert train(tmp_path, {"every_steps": every_steps}, max_steps=1).state.save_steps == interval


@pytest.mark.parametrize("shard", ["2GB", 1000])
@pytest.mark.parametrize(
    ("model", "auto"),
    [(gpt2, "AutoModelForCausalLM"), (bert, "AutoModelForMaskedLM"), (t5, "AutoModelForSeq2SeqLM")],
)
def test_from_pretrained_opens_a_checkpoint_with_tied_weights(tmp_path, model, auto, shard):
    trainer = train(tmp_path, {"max_shard_bytes": shard}, model=model, max_steps=2, save_steps=1)
    folder = tmp_path / "step-00000002"
    assert (folder / "model.safetensors.index.json").exists() == (shard == 1000)
    opened, report = getattr(hf, auto).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert same_weights(opened, trainer.model)
    assert opened.get_output_embeddings().weight is opened.get_input_embeddings().weight
    assert opened.config.architectures == [type(opened).__name__]
    assert hf.AutoTokenizer.from_pretrained(folder)("a c")["input_ids"] == [2, 4]


@pytest.mark.parametrize("model", [lora, p_tuning])
def test_peft_opens_the_adapter_and_the_base_is_not_saved(tmp_path, model):
    trained = train(tmp_path, {"max_shard_bytes": 64}, model=model, max_steps=2).model.eval()
    folder = tmp_path / "step-00000002"
    opened = peft.PeftModel.from_pretrained(base_model(), folder)
    tokens = torch.tensor([[2, 3, 4]])
    assert torch.equal(opened(input_ids=tokens).logits, trained(input_ids=tokens).logits)
    assert b"wte" not in b"".join(path.read_bytes() for path in folder.glob("*.safetensors"))


def test_the_adapters_file_is_as_readable_as_the_others(tmp_path):
    train(tmp_path, {}, model=lora, max_steps=1)
    assert len({file.stat().st_mode for file in (tmp_path / "step-00000001").iterdir()}) == 1


def other_base():
    model = lora()
    model.base_model.model.transformer.wpe.weight.data[3, 3] += 1
    return model


def other_alpha():
    config = lora().peft_config["default"]
    config.lora_alpha = 64
    return peft.get_peft_model(base_model(), config)


@pytest.mark.parametrize(
    ("model", "field"),
    [
        (other_base, "trainable.frozen_weights"),
        (other_alpha, "trainable.adapters.default.lora_alpha"),
    ],
)
def test_lora_resumes_on_another_base_or_scale_only_if_that_is_accepted(tmp_path, model, field):
    train(tmp_path, {}, model=lora, max_steps=1)
    with pytest.raises(stepkeep.ContractMismatchError, match=field):
        train(tmp_path, {}, model=model, max_steps=2)
    train(tmp_path, {"accept_changes": [field]}, model=model, max_steps=2)
    assert saved_steps(tmp_path) == [1, 2]


def test_a_loader_that_gives_other_batches_is_refused(tmp_path):
    train(tmp_path, {}, max_steps=3)
    with pytest.raises(stepkeep.StateMismatchError, match="did not repeat the start of its epoch"):
        train(tmp_path, {}, max_steps=4, **BY_LENGTH)


def test_used_batches_are_not_loaded_again_in_a_later_epoch(tmp_path):
    def collator(rows):
        loaded.append(rows)
        return CAUSAL(rows)

    loaded = []
    train(tmp_path, {}, max_steps=9, eval_strategy="no")  # Eight of the nine batches are used.
    train(tmp_path, {}, max_steps=10, eval_strategy="no", collator=collator)
    assert len(loaded) == 1


class Recording(StepkeepTrainer):
    examples = observed(tuple)

    def training_step(self, model, inputs, *others):
        self.examples += tuple(row[row > 0].tolist() for row in inputs["input_ids"])
        return super().training_step(model, inputs, *others)


@pytest.mark.parametrize("rows", [ROWS[:16], Stream()], ids=["a list", "a stream"])
def test_half_the_batch_with_twice_the_accumulation_goes_on_with_the_same_examples(tmp_path, rows):
    options = {"kind": Recording, "rows": rows}
    whole = train(tmp_path / "whole", {"every_steps": 6}, max_steps=9, **options)
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    start = {"init_from": tmp_path / "whole/step-00000006"}
    resumed = train(tmp_path / "halved", start, max_steps=9, **options)
    assert resumed.examples == whole.examples[6 * 4 :]


def test_a_run_whose_epochs_have_grown_still_reaches_its_last_step(tmp_path):
    train(tmp_path, {}, max_steps=11)
    assert train(tmp_path, {}, max_steps=18, gradient_accumulation_steps=1).state.global_step == 18


@pytest.mark.parametrize("size", [1, 8])
def test_another_batch_size_trains_the_epochs_that_were_asked_for(tmp_path, size):
    def run(size, steps=0):
        trainer = make(
            tmp_path,
            Act("on_step_end", steps, send(signal.SIGUSR1)),
            kind=Recording,
            per_device_train_batch_size=size,
            num_train_epochs=3,
            logging_steps=1,
        )
        trainer.configure_checkpoints(signals=["SIGUSR1"])
        trainer.train()
        return trainer

    legs = [run(2, 7), run(size, 1), run(size)]
    assert sum(len(each.examples) for each in legs) == 3 * len(ROWS)
    assert legs[-1].state.global_step == legs[-1].state.max_steps
    assert all(line.get("learning_rate") != 0 for line in legs[-1].state.log_history)
    assert legs[-1].lr_scheduler.get_last_lr()[0] == 0
    with pytest.warns(UserWarning, match="had finished"):
        assert run(size).examples == ()


def test_a_batch_size_that_was_found_is_kept(tmp_path):
    class Small(StepkeepTrainer):
        def training_step(self, model, inputs, *others):
            if len(inputs["input_ids"]) > 2:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *others)

    options = {"kind": Small, "auto_find_batch_size": True, "per_device_train_batch_size": 3}
    whole = train(tmp_path / "whole", {"at_steps": [4]}, **options)
    start = {"init_from": tmp_path / "whole/step-00000004"}
    assert_continues(train(tmp_path / "resumed", start, init=1, **options), whole)


def test_another_accumulation_goes_on_with_the_batches_that_are_left(tmp_path):
    kind = type("Both", (Recording, Wrapped), {})
    whole = train(tmp_path / "whole", {"every_steps": 2}, kind=kind, max_steps=5)
    start = {"init_from": tmp_path / "whole/step-00000002"}
    resumed = train(tmp_path / "b", start, kind=kind, max_steps=4, gradient_accumulation_steps=3)
    assert resumed.examples == whole.examples[8:]


@pytest.mark.parametrize("kind", [StepkeepTrainer, Wrapped])
def test_ignore_data_skip_starts_the_epoch_afresh(tmp_path, kind):
    options = {"kind": type("Both", (Recording, kind), {})}
    train(tmp_path, {}, max_steps=2, **options)
    assert len(train(tmp_path, {}, max_steps=7, ignore_data_skip=True, **options).examples) == 17


def test_a_loss_that_changes_its_batch_in_place_is_no_cause_for_warning(tmp_path):
    class Changing(StepkeepTrainer):
        def compute_loss(self, model, inputs, **options):
            inputs["labels"][:, 1] = -100
            return super().compute_loss(model, inputs, **options)

    train(tmp_path, {}, kind=Changing, max_steps=3)
    assert train(tmp_path, {}, kind=Changing, max_steps=4).watcher.steps == 1


def test_on_save_is_called_once_its_step_is_on_the_disk(tmp_path):
    class Uploader(hf.TrainerCallback):
        def on_save(self, args, state, *_, **__):
            heard.append((state.global_step, saved_steps(tmp_path)[-1]))

    heard = []
    train(tmp_path, {"every_steps": 2}, Uploader(), max_steps=5)
    assert heard == [(2, 2), (4, 4), (5, 5)]


def test_a_logger_gets_each_saves_figures_and_the_history_does_not(tmp_path):
    class Logger(hf.integrations.TensorBoardCallback):
        def __init__(self):
            self.tb_writer = None

        def on_train_begin(self, *_, **__):
            """It would start TensorBoard's writer."""

        def on_log(self, *_, logs, **__):
            figures.extend(
                name for name, value in logs.items() if "checkpoint" in name and value > 0
            )

    figures = []
    trainer = train(tmp_path, {"every_steps": 2}, Logger(), max_steps=3)
    assert figures == [f"checkpoint/{each}" for each in ("bytes", "waited_seconds", "seconds")] * 2
    assert "checkpoint/" not in repr(trainer.state.log_history)


def test_lora_keeps_frozen_rows_that_were_added_to_the_embedding(tmp_path):
    def model():
        base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(len(WORDS) + 2, mean_resizing=False)
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2))

    base_model().save_pretrained(tmp_path / "base")
    whole = train(tmp_path / "a", {"every_steps": 2}, model=model, max_steps=4)
    start = {"init_from": tmp_path / "a/step-00000002"}
    assert_continues(train(tmp_path / "b", start, model=model, max_steps=4, init=1), whole)


def test_the_final_checkpoint_has_the_weights_that_an_optimizer_evaluates_with(tmp_path):
    class TwoModes(torch.optim.SGD):
        def eval(self):
            self.param_groups[0]["params"][0].data.fill_(7)

    trainer = make(tmp_path, max_steps=2, save_steps=1, eval_strategy="no")
    trainer.optimizer = TwoModes(trainer.model.parameters())
    trainer.train()
    embeddings = (
        stepkeep.Reader(tmp_path).open(step).read("model")["transformer.wte.weight"]
        for step in (1, 2)
    )
    assert [bool((each == 7).all()) for each in embeddings] == [False, True]


@pytest.mark.parametrize("argument", ["enable_jit_checkpoint", "save_only_model"])
def test_the_trainers_other_ways_to_save_are_refused(tmp_path, argument):
    if not hasattr(hf.TrainingArguments, argument):
        pytest.skip("this version has no such way")
    with pytest.raises(stepkeep.InvalidUseError, match=argument):
        train(tmp_path, {}, **{argument: True})


def test_each_trial_of_a_search_has_a_run_of_its_own(tmp_path):
    def search(kind, rates):
        trainer = make(tmp_path / kind.__name__, kind=kind, max_steps=3)
        trainer.model_init, left = gpt2, list(rates)

        def space(trial):
            rate = left.pop(0)
            return {"learning_rate": trial.suggest_float("learning_rate", rate, rate)}

        best = trainer.hyperparameter_search(
            space, lambda metrics: metrics["eval_loss"], len(rates), backend="optuna"
        )
        return best.objective, best.hyperparameters

    for rates in (0.02, 0.001), (0.01, 0.03):
        assert search(StepkeepTrainer, rates) == search(hf.Trainer, rates)
    assert [saved_steps(each) for each in (tmp_path / "StepkeepTrainer").iterdir()] == [[3]] * 4


def test_another_contract_is_refused(tmp_path):
    train(tmp_path, {"dir": tmp_path / "run", "contract": {"batch": 4}}, max_steps=1)
    with pytest.raises(stepkeep.ContractMismatchError, match="batch"):
        train(tmp_path, {"dir": tmp_path / "run", "contract": {"batch": 8}})


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"seed": 7, "max_steps": 3}, "experiment.seed"),
        ({"rows": ROWS[::-1], "max_steps": 3, "ignore_data_skip": True}, "experiment.data"),
        ({"learning_rate": 0.5}, "experiment.learning_rate"),
    ],
)
def test_a_finished_run_is_not_taken_for_another_experiment(tmp_path, change, field):
    train(tmp_path, {}, max_steps=2)
    files, options = files_in(tmp_path), {"max_steps": 2} | change
    other = make(tmp_path, init=1, **options)
    with pytest.raises(stepkeep.ContractMismatchError, match=f"{field} was"):
        other.train()
    assert files_in(tmp_path) == files and same_weights(other.model, make(tmp_path, init=1).model)
    accepted = {"accept_changes": [field, "experiment.max_steps"]}
    with nullcontext() if "max_steps" in change else pytest.warns(match="had finished"):
        train(tmp_path, accepted, **options)


def test_a_branch_from_a_finished_run_may_have_another_seed(tmp_path):
    train(tmp_path / "a", {}, max_steps=5)
    assert (
        train(tmp_path / "b", {"init_from": tmp_path / "a"}, max_steps=6, seed=7).watcher.steps == 1
    )


def test_a_script_that_asks_for_no_resume_goes_on_only_with_its_own_unfinished_run(
    tmp_path, unbroken
):
    train(tmp_path, {"stop_after_seconds": 1e-6})
    with pytest.raises(stepkeep.ContractMismatchError, match="experiment.seed"):
        make(tmp_path, seed=7).train(resume_from_checkpoint=False)
    (resumed := make(tmp_path)).train(resume_from_checkpoint=False)
    assert_continues(resumed, unbroken)
    with pytest.raises(stepkeep.InvalidUseError, match="finished at step 10"):
        make(tmp_path).train(resume_from_checkpoint=False)
    assert saved_steps(tmp_path) == [1, 10]


def test_a_model_is_pinned_by_its_architecture_and_not_by_its_job_or_its_options(tmp_path):
    def run(job, steps, **changes):
        def model():
            config = gpt2().config.to_dict() | {"note": job, "_name_or_path": f"/tmp/{job}"}
            return hf.GPT2LMHeadModel(hf.GPT2Config(**config | changes))

        return train(tmp_path, {}, model=model, max_steps=steps, run_name=job)

    run("a", 1)
    with pytest.warns(UserWarning, match="had finished"):
        run("b", 1)
    with pytest.raises(stepkeep.ContractMismatchError, match="model.config.n_head was 2"):
        run("b", 2, n_head=4)
    assert run("b", 2, resid_pdrop=0, use_cache=False, initializer_range=1.0).watcher.steps == 1


SCALE = {}  # State that is no attribute.


class Scaled(hf.Trainer):
    def compute_loss(self, model, inputs, **options):
        loss = super().compute_loss(model, inputs, **options)
        if model.training:
            SCALE["mean"] = 0.5 * SCALE.get("mean", 1.0) + 0.5 * loss.item()
            return loss / SCALE["mean"]
        return loss

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        SCALE["mean"] = float(Path(checkpoint, f"mean{self.args.process_index}.txt").read_text())


class InSave(StepkeepTrainer, Scaled):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "mean0.txt").write_text(repr(SCALE["mean"]))
        Path(output_dir, "empty").touch()


class InSaveCheckpoint(StepkeepTrainer, Scaled):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        (folder / f"mean{self.args.process_index}.txt").write_text(repr(SCALE["mean"]))


class WithTheTrainersFiles(InSave):
    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        Path(output_dir, "optimizer.pt").unlink()


@pytest.mark.parametrize("kind", [InSave, InSaveCheckpoint, WithTheTrainersFiles])
def test_what_a_subclass_saves_by_itself_comes_back(tmp_path, kind):
    options = {"kind": kind, "max_steps": 4, "save_steps": 2, "eval_strategy": "no"}
    SCALE.clear()
    whole = train(tmp_path / "whole", {}, **options)
    SCALE.clear()
    saved = tmp_path / "whole/step-00000002"
    assert_continues(train(tmp_path / "resumed", {"init_from": saved}, init=1, **options), whole)
    assert (saved / "mean0.txt").exists() == (kind is not WithTheTrainersFiles)
    assert [each.name[:4] for each in saved.parent.iterdir() if each.is_dir()] == ["step"] * 2


def mixed_adapters():
    return peft.get_peft_model(base_model(), peft.LoraConfig(r=2), mixed=True)


class Unsaving(StepkeepTrainer):
    def save_model(self, *_, **__):
        raise NotImplementedError


@pytest.mark.parametrize("options", [{"model": mixed_adapters}, {"kind": Unsaving}])
def test_a_file_that_no_resume_reads_fails_no_save(tmp_path, options):
    with pytest.warns(UserWarning, match="checkpoints.* lack"):
        train(tmp_path, {}, max_steps=1, remove_unused_columns=False, **options)
    assert saved_steps(tmp_path) == [1]


def test_parameters_of_the_trainers_own_are_trained_and_come_back(tmp_path):
    class Weighted(StepkeepTrainer):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.scale = torch.nn.Linear(1, 1)
            self.optimizer = torch.optim.AdamW([*self.model.parameters(), *self.scale.parameters()])

        def compute_loss(self, model, inputs, **options):
            if not model.training:
                return super().compute_loss(model, inputs, **options)
            self.scale.zero_grad()
            return self.scale(super().compute_loss(model, inputs, **options)[None])[0]

    options = {"kind": Weighted, "max_steps": 4, "save_steps": 2}
    whole = train(tmp_path / "a", {}, **options)
    resumed = train(tmp_path / "b", {"init_from": tmp_path / "a/step-00000002"}, **options)
    assert same_weights(resumed.scale, whole.scale) and same_weights(resumed.model, whole.model)
