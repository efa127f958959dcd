"""Stock safetensors, torch and xxhsum read what write_examples.cpp saves."""

import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file, load_model

FIRST = "step-00000001"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    subprocess.run([os.environ["PROGRAM"]], cwd=folder, check=True)
    return folder


def assert_every_layout(tensors):
    block = torch.arange(120.0).view(2, 3, 4, 5)
    expected = {
        "scalar": block.sum(),
        "empty": block[:, :0],
        "transposed": block.transpose(0, 3),
        "channels_last": block,
        "window": block[1, 1:],
        "stepped": block[..., 1::2],
        "expanded": block[0, 0, 1].expand(3, 5),
        "conjugate": torch.complex(block, -2 * block).transpose(1, 2),
        "negated": -2 * block,
    }
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def test_every_dtype_has_its_bytes(runs):
    tensors = load_file(runs / "dtypes" / FIRST / "model.safetensors")
    assert tensors.pop("bool").tolist() == [[False, True, False], [True, False, True]]
    assert len(tensors) >= 17
    for name, tensor in tensors.items():
        assert (tensor.dtype, tensor.shape) == (getattr(torch, name), (2, 3))
        found = tensor.view(torch.uint8).flatten().tolist()
        assert found == [i * 37 % 251 for i in range(tensor.nbytes)], name


def test_every_layout_has_its_values(runs):
    assert_every_layout(load_file(runs / "layouts" / FIRST / "model.safetensors"))


def test_the_index_leads_to_every_tensor_of_the_shards(runs):
    folder = runs / "shards" / FIRST
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    tensors = {name: load_file(folder / file)[name] for name, file in index["weight_map"].items()}
    assert_every_layout(tensors)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())


def test_a_tie_is_stored_under_its_first_name_and_loads_strictly(runs):
    file = runs / "ties" / FIRST / "model.safetensors"
    assert list(load_file(file)) == ["wte"]
    model = torch.nn.Module()
    model.wte = model.head = torch.nn.Parameter(torch.zeros(3, 4))
    load_model(model, file, strict=True)
    assert model.head.flatten().tolist() == list(range(12))


def test_xxhsum_accepts_every_checkpoint_and_covers_every_file(runs):
    folders = list(runs.rglob("step-*"))
    assert folders
    for folder in folders:
        report = subprocess.check_output(["xxhsum", "--strict", "-c", "XXH128SUMS"], cwd=folder)
        checked = {line.removesuffix(": OK") for line in report.decode().splitlines()}
        assert checked == {file.name for file in folder.iterdir()} - {"XXH128SUMS"}


def read_state_dict(folder):
    file = folder / "optimizer.safetensors"
    tensors = load_file(file) if file.exists() else {}
    return json.loads(
        (folder / "optimizer.json").read_text(),
        object_hook=lambda value: tensors[value["$tensor"]] if "$tensor" in value else value,
    )


def descend(optimizer, parameters, steps):
    def closure():
        optimizer.zero_grad()
        loss = sum((parameter - 1).pow(4).mean() for parameter in parameters)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


@pytest.mark.parametrize(
    "name",
    [
        "SGD",
        "SGD_nesterov",
        "Adam",
        "Adam_amsgrad",
        "AdamW",
        "Adagrad",
        "RMSprop",
        "RMSprop_centered",
        "LBFGS",
    ],
)
def test_pythons_optimizer_goes_on_from_the_saved_state(runs, name):
    before, after = sorted((runs / "optimizers" / name).glob("step-*"))
    weights = load_file(before / "model.safetensors")
    parameters = [weights[key].requires_grad_() for key in ("a", "b")]
    optimizer = getattr(torch.optim, name.split("_")[0])(parameters, lr=123)
    optimizer.load_state_dict(read_state_dict(before))
    descend(optimizer, parameters, 2)
    torch.testing.assert_close(weights, load_file(after / "model.safetensors"))
