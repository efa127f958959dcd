"""An export has what `save_pretrained` writes, all that was trained, and nothing private."""

import copy
import json
import subprocess

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from test_transformers import TOKENIZER, base_model, gpt2, lora, make, p_tuning, train
from test_transformers_publishing import COMMAND, command, logits
from trainer_runs import WARNINGS_ARE_ERRORS

import stepkeep

pytestmark = pytest.mark.filterwarnings("ignore", *WARNINGS_ARE_ERRORS)

LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = LAYERS | {"vocab_size": 16, "num_key_value_heads": 2}


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_local_experts=3))


def llava():
    text = hf.LlamaConfig(**TEXT, tie_word_embeddings=True)
    vision = hf.CLIPVisionConfig(**LAYERS, image_size=4, patch_size=2)
    config = hf.LlavaConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
    return hf.LlavaForConditionalGeneration(config)


def marian():
    """It does not save its table of positions."""
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
    return hf.MarianMTModel(hf.MarianConfig(vocab_size=16, decoder_start_token_id=0, **sizes))


class Shuffling(hf.GPT2LMHeadModel):
    """Moves elements in ways that no small model of the library does."""

    def save_pretrained(self, folder, **options):
        state = self.state_dict()
        up, down = (state.pop(f"transformer.h.0.mlp.{each}.weight") for each in ("c_fc", "c_proj"))
        both = torch.stack([up, down.T], dim=1).reshape(4, 2, -1).transpose(0, 1).reshape(8, -1)
        for number, part in enumerate(both.chunk(4, dim=1), start=3):
            state[f"parts.{number}.mixed.weight"] = part.contiguous()
        biases = [state.pop(f"transformer.h.0.mlp.{each}.bias") for each in ("c_fc", "c_proj")]
        super().save_pretrained(folder, state_dict=state | {"bias": torch.cat(biases)}, **options)


def shuffling():
    return Shuffling(gpt2().config)


def saved(folder, **items):
    with stepkeep.Checkpointer(folder, quiet=True) as checkpoints:
        checkpoints.track(**items)
        checkpoints.save(1)
        return checkpoints.export_weights()


def load_into(model, export):
    with stepkeep.Checkpointer(export.parent / "unused", quiet=True) as checkpoints:
        checkpoints.track(model=model)
        checkpoints.load_weights(export)
    return model


def assert_equal(left, right):
    torch.testing.assert_close(dict(left), dict(right), rtol=0, atol=0)


def disturb(model):
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.add_(torch.randn_like(parameter) / 10)


@pytest.mark.parametrize("build", [mixtral, llava, marian, shuffling])
def test_names_and_values_are_those_of_save_pretrained(tmp_path, build):
    model = build()
    if build is not marian:
        disturb(model)
    model.save_pretrained(tmp_path / "stock")
    live = saved(tmp_path / "run", model=model)
    exported = command("export", tmp_path / "run", "--to", tmp_path / "copy")
    mean = command("average", tmp_path / "run", "1", "--to", tmp_path / "mean")
    again = command("export", exported, "--to", tmp_path / "again")
    for export in (live, exported, mean, again):
        files = (each / "model.safetensors" for each in (export, tmp_path / "stock"))
        assert_equal(*map(load_file, files))
    for source in (again, tmp_path / "stock"):
        assert_equal(load_into(build(), source).state_dict(), model.state_dict())


def test_diff_compares_a_rearranged_export_with_its_run_and_with_save_pretrained(tmp_path):
    model = mixtral()
    model.save_pretrained(tmp_path / "stock")
    export = saved(tmp_path / "run", model=model)
    for other in ("run", "stock"):
        subprocess.run([COMMAND, "diff", tmp_path / other, export, "--item=model"], check=True)


def test_a_model_that_computes_what_it_saves_is_refused_at_the_start(tmp_path):
    class Doubling(hf.GPT2LMHeadModel):
        def save_pretrained(self, folder, **options):
            state = {name: each * 2 for name, each in self.state_dict().items()}
            super().save_pretrained(folder, state_dict=state, **options)

    def build():
        return Doubling(gpt2().config)

    trainer = make(tmp_path, model=build)
    trainer.configure_checkpoints(export="bf16")
    with pytest.raises(stepkeep.UnsupportedError, match="computes new values"):
        trainer.train()
    assert trainer.watcher.steps == 0
    train(tmp_path, {}, model=build, max_steps=1).model.save_pretrained(tmp_path / "own")
    with pytest.raises(subprocess.CalledProcessError):
        command("export", tmp_path)


def test_a_writers_tokenizer_is_exported_and_its_other_files_are_not(tmp_path):
    (tmp_path / "dict.txt").write_text("a 1\nb 1\n")
    (tmp_path / "codes").write_text("a b 1\n")
    tokenizer = hf.BertweetTokenizer(str(tmp_path / "dict.txt"), str(tmp_path / "codes"))
    tokenizer.save_pretrained(tmp_path / "stock")

    def write(folder):
        tokenizer.save_pretrained(folder)
        for name in ("train.py", "vocab_of_patients.txt", "training_args.bin"):
            (folder / name).write_text("private")

    with stepkeep.Checkpointer(tmp_path / "run", quiet=True) as checkpoints:
        checkpoints.track(model=gpt2())
        checkpoints.track_writer("all", write)
        checkpoints.save(1)
        checkpoints.save(2)
    own = {
        "SHA256SUMS",
        "XXH128SUMS",
        "manifest.json",
        "model.safetensors",
        "generation_config.json",
    }
    export = command("export", tmp_path / "run")
    assert {each.name for each in export.iterdir()} - own - {"config.json"} == {
        each.name for each in (tmp_path / "stock").iterdir()
    }


def test_an_export_does_not_say_where_its_base_was_read_from(tmp_path):
    base_model().save_pretrained(tmp_path / "private")
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "private")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    export = saved(tmp_path / "run", model=model, tokenizer=TOKENIZER)
    assert not [each for each in export.iterdir() if bytes(tmp_path) in each.read_bytes()]
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base_model(), export)), logits(model))


def thawed(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= ".ln_1." in name or ".wte." in name
    return model


@pytest.mark.parametrize("build", [lora, p_tuning])
def test_a_trainers_adapter_has_what_was_trained_beside_it(tmp_path, build):
    trainer = train(tmp_path, {"export": "f16"}, model=lambda: thawed(build()), max_steps=2)
    [live] = (tmp_path / "exports").iterdir()
    assert command("export", tmp_path, "--dtype=f16") == live
    opened = peft.PeftModel.from_pretrained(base_model(), command("export", tmp_path))
    assert torch.equal(logits(opened), logits(trainer.model))


@pytest.mark.parametrize("trainable_only", [False, True])
def test_an_adapter_from_ones_own_loop_has_it_too(tmp_path, trainable_only):
    model = lora()
    with stepkeep.Checkpointer(tmp_path, trainable_only=trainable_only, quiet=True) as checkpoints:
        checkpoints.track(model=model)
        checkpoints.on_train_begin()
        disturb(thawed(model))
        checkpoints.save(1)
        model.requires_grad_(False)
        checkpoints.save(2)
        live = checkpoints.export_weights()
    assert command("export", tmp_path) == live
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base_model(), live)), logits(model))
    assert torch.equal(logits(load_into(lora(), live)), logits(model))


@pytest.mark.parametrize("way", ["resume", "load_weights"])
def test_a_later_process_keeps_it_although_it_is_frozen_there(tmp_path, way):
    first = thawed(lora())
    disturb(first)
    export = saved(tmp_path / "first", model=first)
    model, folder = lora(), tmp_path / ("first" if way == "resume" else "second")
    with stepkeep.Checkpointer(folder, quiet=True) as checkpoints:
        checkpoints.track(model=model)
        if way == "load_weights":
            checkpoints.load_weights(export)
        checkpoints.on_train_begin()
        disturb(model)
        checkpoints.save(2)
        live = checkpoints.export_weights()
    assert command("export", folder) == live
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base_model(), live)), logits(model))


@pytest.mark.parametrize("is_tracked", [True, False], ids=["tracked", "in_a_writer"])
def test_a_tokenizer_is_exported_as_it_is_now(tmp_path, is_tracked):
    tokenizer = copy.deepcopy(TOKENIZER)
    with stepkeep.Checkpointer(tmp_path, quiet=True) as checkpoints:
        checkpoints.track(model=gpt2())
        if is_tracked:
            checkpoints.track(tokenizer=tokenizer)
        else:
            checkpoints.track_writer("tokenizer", tokenizer.save_pretrained)
        checkpoints.save(1)
        tokenizer.add_tokens(["<tool>"])
        checkpoints.save(2)
        tokenizer.chat_template = "{{ messages }}"
        checkpoints.save(3)
    opened = [
        hf.PreTrainedTokenizerFast.from_pretrained(command("export", tmp_path, s)) for s in "23"
    ]
    assert [len(each) for each in opened] == [len(TOKENIZER) + 1] * 2
    assert [each.chat_template for each in opened] == [None, "{{ messages }}"]


def test_an_adapter_has_the_running_statistics_of_a_frozen_base(tmp_path):
    def base():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

    model = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["0"]))
    model(rows := torch.randn(4, 3) + 5)
    opened = peft.PeftModel.from_pretrained(base(), saved(tmp_path, model=model))
    assert torch.equal(opened.eval()(rows), model.eval()(rows))


def test_several_adapters_are_each_averaged_and_checked(tmp_path):
    model = peft.get_peft_model(base_model(), peft.LoraConfig(task_type="CAUSAL_LM"))
    model.add_adapter("second", peft.LoraConfig(task_type="CAUSAL_LM", r=3))
    model.set_adapter("second")
    with stepkeep.Checkpointer(tmp_path, on_nan="ignore", quiet=True) as checkpoints:
        checkpoints.track(model=model)
        for step in (1, 2):
            disturb(model)
            checkpoints.save(step)
        with torch.no_grad():
            next(each for each in model.parameters() if each.requires_grad).fill_(torch.nan)
        checkpoints.save(3)
    model.requires_grad_(False)
    mean = command("average", tmp_path, "1", "2", "--to", tmp_path / "mean")
    folders = [*sorted(tmp_path.glob("step-*"))[:2], mean]
    first, second, both = (peft.load_peft_weights(str(each / "second")) for each in folders)
    torch.testing.assert_close(both, {name: (first[name] + second[name]) / 2 for name in first})
    assert (
        load_into(model, mean)
        .get_parameter("base_model.model.transformer.h.0.attn.c_attn.lora_A.second.weight")
        .equal(both["base_model.model.transformer.h.0.attn.c_attn.lora_A.weight"])
    )
    with pytest.raises(subprocess.CalledProcessError) as failure:
        command("export", tmp_path, "3")
    assert json.loads(failure.value.stdout)["error"] == "unhealthy"
