"""The lint step that keeps each trainer's table of private names complete."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TABLE = 'ROWS = [Names("trainer", "_known", "patched", since="2.6")]'
KNOWN_USES = 'trainer._known\nwrapped(trainer, "patched", f)\n'


def faults(root):
    check = [sys.executable, ROOT / "tools/check_private_names.py", root]
    result = subprocess.run(check, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (int(bool(result.stdout)), "")
    return result.stdout


def faults_of(root, source):
    files = {
        "lightning/_names.py": TABLE,
        "lightning/a.py": source,
        "transformers/_names.py": "",
        "_trainers/__init__.py": "",
    }
    for name, text in files.items():
        path = root / "adapters/python/stepkeep" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return faults(root)


def test_the_adapters_use_only_what_their_tables_declare():
    assert faults(ROOT) == ""


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("trainer.fit_loop._new", "_new"),
        ("self._trainer._new = 1", "_new"),
        ('vars(trainer)["_new"]', "_new"),
        ("from lightning.pytorch.loops import _New", "_New"),
        ("class A(Trainer):\n    def _new(self): ...", "_new"),
        ("class A(Trainer):\n    def f(self): self._new()", "_new"),
        ('self._wrap(trainer, "new", f)', "new"),
        ('swapped(trainer, "new", 1)', "new"),
        ("wrapped(trainer, variable, f)", "variable"),
        ("override(loader, __len__=f)", "__len__"),
        ('getattr(trainer, "new", None)', "new"),
        ('hasattr(trainer, "new")', "new"),
    ],
)
def test_a_name_that_the_table_lacks_fails(tmp_path, line, name):
    assert f"`{name}` is not declared in lightning" in faults_of(tmp_path, KNOWN_USES + line)


@pytest.mark.parametrize(
    "line",
    [
        "class A:\n    def _own(self): self._field",
        "class A(Trainer):\n    def _stepkeep_own(self): ...",
        "self._checkpoints._settings",
        'getattr(trainer, "public")',
        'getattr(trainer, "_known", None)',
    ],
)
def test_stepkeeps_own_names_and_declared_ones_pass(tmp_path, line):
    assert faults_of(tmp_path, KNOWN_USES + line) == ""


def test_a_row_that_nothing_uses_fails(tmp_path):
    assert "nothing uses `patched`" in faults_of(tmp_path, "trainer._known")
