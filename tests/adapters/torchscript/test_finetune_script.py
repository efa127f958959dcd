"""The sample as a real process, on modules that Python has scripted."""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file
from support.trainer import attempt, ending, finish, first_step
from torch import nn

SOURCE = Path(__file__).with_name("classifier.py")
STEPS = 50

os.environ["OMP_NUM_THREADS"] = "1"  # The model is too small for more.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def import_classifier(folder, old="", new=""):
    """classifier.py as another Python module in another folder, with `old` replaced."""
    assert old in SOURCE.read_text()
    file = folder / f"{folder.name}.py"
    file.write_text("\n" + SOURCE.read_text().replace(old, new))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    finish([sys.executable, SOURCE, folder / "module.pt"])
    inputs = torch.randn(200, 3, 4, generator=torch.Generator().manual_seed(0))
    labels = (inputs[:, -1, 0] > 0).long()
    save_file({"inputs": inputs, "labels": labels}, folder / "data.safetensors")
    return folder


@pytest.fixture(scope="module")
def command(given):
    def build(folder, steps=STEPS, module=given / "module.pt", data=given / "data.safetensors"):
        files = ["--module", module, "--data", data, "--dir", folder]
        return [os.environ["PROGRAM"], *files, "--steps", str(steps), "--lr", "0.02"]

    return build


@pytest.fixture(scope="module")
def finished(command, given):
    finish(command(given / "run"))
    return given / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_it_learns(command, tmp_path):
    output = finish(command(tmp_path, 100)).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert min(losses[1:]) < losses[0] / 2


def test_python_opens_the_archive_with_the_state_of_its_step(finished):
    for step in (25, 50):
        folder = finished / f"step-{step:08d}"
        model = torch.jit.load(folder / "model.pt")
        weights = model.state_dict()
        assert weights.pop("again.weight").equal(weights["body.0.weight"])
        torch.testing.assert_close(weights, load_file(folder / "model.safetensors"), rtol=0, atol=0)
        assert weights["body.1.num_batches_tracked"] == step
        assert len(model.recent) == min(step, 30)
        assert model.eval()(torch.ones(1, 3, 4)).shape == (1, 2)


def test_the_eager_model_loads_the_weights_strictly(finished, tmp_path):
    file = finished / "step-00000050/model.safetensors"
    model = import_classifier(tmp_path).Classifier()
    load_model(model, file, strict=True)
    assert model.head.weight.equal(load_file(file)["head.weight"])


def test_scripting_again_elsewhere_is_no_change(command, given, run, tmp_path):
    torch.jit.script(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)))  # Takes the plain names.
    import_classifier(tmp_path).write(tmp_path / "again.pt")
    assert first_step(finish(command(run, module=tmp_path / "again.pt")).stdout) == STEPS


def test_the_deployed_archive_is_no_change_either(command, finished, run):
    archive = finished / "step-00000025/model.pt"
    assert first_step(finish(command(run, module=archive)).stdout) == STEPS


@pytest.mark.parametrize(
    ("old", "new", "methods"),
    [
        ("Dropout(0.25)", "Dropout(0.5)", ["body.2.forward"]),
        ("x * 0.5", "x * 0.75", ["forward"]),
        ("self.count += 1", "self.count += 2", ["forward"]),
        ("output * 4.0", "output * 3.0", ["forward", "head.forward_hooks[0]"]),
        ("LATE = 1", "LATE = 2", ["forward"]),
    ],
    ids=["submodule", "function", "class", "hook", "enum"],
)
def test_a_changed_constant_is_named_and_can_be_accepted(command, run, tmp_path, old, new, methods):
    import_classifier(tmp_path, old, new).write(tmp_path / "changed.pt")
    changed = command(run, module=tmp_path / "changed.pt")
    refusal = attempt(changed).stderr
    assert re.findall(r"method model\.graph\.(\S+) has changed", refusal) == methods
    assert first_step(finish([*changed, "--set", "accept_changes=model.graph"]).stdout) == STEPS


def test_a_traced_module_resumes_exactly(command, tmp_path):
    def train(folder, steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2), nn.Dropout(0.25))
        torch.jit.trace(model, torch.ones(2, 3, 4), check_trace=False).save(tmp_path / "traced.pt")
        return finish(command(tmp_path / folder, steps, module=tmp_path / "traced.pt")).stdout

    train("resumed", 3)
    resumed = train("resumed", 9)
    assert (first_step(resumed), ending(resumed)) == (3, ending(train("unbroken", 9)))


@pytest.mark.skipif(torch.backends.quantized.engine == "none", reason="torch cannot quantize here")
def test_a_module_with_some_weights_packed_is_refused(command, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 2))
    torch.jit.script(torch.ao.quantization.quantize_dynamic(model)).save(tmp_path / "packed.pt")
    result = attempt(command(tmp_path / "run", module=tmp_path / "packed.pt"))
    assert result.returncode == 1
    assert "hides weights in '2._packed_params._packed_params'" in result.stderr


def test_bad_input_is_named(command, finished, tmp_path):
    def complaint(**files):
        result = attempt(command(finished, **files))
        assert result.returncode == 1
        return result.stderr

    data = tmp_path / "data.safetensors"
    assert "give --data" in complaint(data=data)
    save_file({"inputs": torch.ones(3, 3, 4), "labels": torch.zeros(2).long()}, data)
    assert "'labels' of shape [N]" in complaint(data=data)
    assert "give --module" in complaint(module=data)
    save_file({"inputs": torch.ones(200, 3, 4), "labels": torch.zeros(200).long()}, data)
    assert "data_sha256" in complaint(data=data)
