"""Exports that the stock loaders open, and pushes to a stand-in for the Hub."""

import base64
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from test_transformers import TOKENIZER, base_model, gpt2, lora, p_tuning, train
from trainer_runs import WARNINGS_ARE_ERRORS

import stepkeep

pytestmark = pytest.mark.filterwarnings("ignore", *WARNINGS_ARE_ERRORS)

COMMAND = Path(os.environ["STEPKEEP_LIBRARY"]).parents[1] / "bin" / "stepkeep"


def command(*arguments):
    done = subprocess.run(
        [COMMAND, *arguments, "--json"], capture_output=True, text=True, check=True
    )
    return Path(json.loads(done.stdout)["path"])


def logits(model):
    return model.eval()(input_ids=torch.tensor([[2, 3, 4]])).logits


def assert_opens_as(model, export):
    if isinstance(model, peft.PeftModel):
        opened = peft.PeftModel.from_pretrained(base_model(), export)
        assert [each.name for each in export.glob("*.safetensors")] == ["adapter_model.safetensors"]
    else:
        opened = hf.AutoModelForCausalLM.from_pretrained(export)
    assert torch.equal(logits(opened), logits(model))
    assert hf.AutoTokenizer.from_pretrained(export).get_vocab() == TOKENIZER.get_vocab()
    subprocess.run([COMMAND, "verify", export], check=True)


@pytest.mark.parametrize("model", [gpt2, lora, p_tuning])
def test_a_trainers_export_opens_also_from_the_command(tmp_path, model):
    trainer = train(tmp_path / "run", {"export": "bf16", "every_steps": 5}, model=model)
    assert_opens_as(trainer.model, command("export", tmp_path / "run", "--to", tmp_path / "whole"))
    [export] = (tmp_path / "run" / "exports").iterdir()
    assert command("export", tmp_path / "run", "--dtype", "bf16") == export
    assert (export / "tokenizer.json").is_file() and not (export / "trainer_state.json").exists()


def test_an_average_of_adapters_is_an_adapter(tmp_path):
    train(tmp_path / "run", {"every_steps": 5}, model=lora)
    folders = [
        *sorted((tmp_path / "run").glob("step-*")),
        command("average", tmp_path / "run", "5", "10", "--to", tmp_path / "mean"),
    ]
    first, second, mean = (peft.load_peft_weights(str(each)) for each in folders)
    assert mean.keys() == first.keys()
    for name, value in mean.items():
        torch.testing.assert_close(value, (first[name] + second[name]) / 2)


@pytest.mark.parametrize("make", [gpt2, lora, p_tuning])
def test_the_average_of_the_last_checkpoints_opens_as_an_export_does(tmp_path, make):
    train(tmp_path / "run", {"every_steps": 2}, model=make)
    mean = command("average", tmp_path / "run", "--last", "3", "--to", tmp_path / "mean")

    def opened(folder):
        if make is gpt2:
            return hf.AutoModelForCausalLM.from_pretrained(folder)
        return peft.PeftModel.from_pretrained(base_model(), folder)

    last = [opened(each).state_dict() for each in sorted((tmp_path / "run").glob("step-*"))[-3:]]
    for name, value in opened(mean).state_dict().items():
        torch.testing.assert_close(value, sum(each[name] for each in last) / 3)
    assert hf.AutoTokenizer.from_pretrained(mean).get_vocab() == TOKENIZER.get_vocab()


@pytest.mark.parametrize("name", ["model", "policy"])
@pytest.mark.parametrize("make", [gpt2, lora])
def test_an_export_from_a_loop_of_ones_own_opens(tmp_path, make, name):
    model = make()
    with stepkeep.Checkpointer(tmp_path / "run", quiet=True) as checkpoints:
        checkpoints.track(**{name: model}, tokenizer=TOKENIZER)
        checkpoints.save(1)
        checkpoints.wait()
        assert_opens_as(model, command("export", tmp_path / "run", "--to", tmp_path / "saved"))
        with torch.no_grad():
            for parameter in filter(lambda each: each.requires_grad, model.parameters()):
                parameter.add_(0.1)
        assert_opens_as(model, checkpoints.export_weights())
    assert len(list((tmp_path / "run" / "exports").iterdir())) == 1


def test_a_damaged_config_is_not_exported(tmp_path):
    train(tmp_path, {})
    config = tmp_path / "step-00000010" / "config.json"
    config.write_text(config.read_text().replace("16", "17"))
    with pytest.raises(subprocess.CalledProcessError) as failure:
        command("export", tmp_path)
    assert "config.json" in failure.value.stdout + failure.value.stderr


def test_an_item_named_config_keeps_its_file(tmp_path):
    with stepkeep.Checkpointer(tmp_path, quiet=True) as checkpoints:
        checkpoints.track(model=gpt2(), config={"seed": 1})
        saved = checkpoints.save(1)
        assert (
            hf.AutoModelForCausalLM.from_pretrained(checkpoints.export_weights()).config.n_embd == 8
        )
    assert json.loads((saved / "config.json").read_text()) == {"seed": 1}


def test_a_config_that_cannot_be_written_does_not_fail_a_save(tmp_path):
    model = gpt2()
    model.config.weights = torch.ones(2)
    with stepkeep.Checkpointer(tmp_path, quiet=True) as checkpoints:
        checkpoints.track(model=model)
        with pytest.warns(UserWarning, match="will lack config.json"):
            saved = checkpoints.save(1)
    assert (saved / "model.safetensors").exists() and not (saved / "config.json").exists()


class Hub(BaseHTTPRequestHandler):
    """Takes every file as a regular one, inside its commit."""

    def log_message(self, *_):
        pass

    def answer(self, reply, status=200):
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.answer({}, 404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repository = f"http://{self.headers['Host']}/user/model"
        if "/preupload/" in self.path:
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [each | regular for each in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            files = [
                each["value"]
                for each in map(json.loads, body.splitlines())
                if each["key"] == "file"
            ]
            self.server.commits.append(
                {each["path"]: base64.b64decode(each["content"]) for each in files}
            )
            self.answer({"commitUrl": f"{repository}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.answer({"url": repository})


PUSHING = """
import sys
from test_transformers import train
hub = {"hub_model_id": "user/model", "hub_strategy": "checkpoint", "hub_always_push": True}
train(sys.argv[1], {"every_steps": 5}, push_to_hub=True, **hub).push_to_hub()
"""


def test_a_push_has_the_model_and_the_last_checkpoint_but_not_the_run_folder(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": "none",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
        }
        program = [sys.executable, "-B", "-c", PUSHING, tmp_path / "run"]
        subprocess.run(program, env=environment, cwd=Path(__file__).parent, check=True)
        hub.shutdown()

    manifests = [
        each["last-checkpoint/manifest.json"]
        for each in hub.commits
        if "last-checkpoint/manifest.json" in each
    ]
    assert [json.loads(each)["step"] for each in manifests] == [5, 10]
    pushed = {name: content for commit in hub.commits for name, content in commit.items()}
    assert {name.partition("/")[0] for name in pushed if "/" in name} == {"last-checkpoint"}
    assert not [name for name in pushed if name.startswith(".") or name == "latest"]
    for name, content in pushed.items():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(content)
    with pytest.warns(UserWarning, match="had finished at step 10"):
        resumed = train(tmp_path / "next", {"init_from": tmp_path / "clone" / "last-checkpoint"})
    opened = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "clone")
    assert resumed.watcher.steps == 0 and torch.equal(logits(opened), logits(resumed.model))
