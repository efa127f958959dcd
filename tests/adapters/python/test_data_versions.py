"""The first release recorded the place in the data in three ways, and each still resumes.

Each folder of version-1/ is step 13 of `train` with that host and loader, as 042736d saved it.
"""

from functools import partial
from pathlib import Path

import pytest
from data_hosts import LOADERS, on_ranks, train

SAVED = [
    ("own loop", "ResumableLoader"),
    ("own loop", "stateful"),
    ("Lightning", "ResumableLoader"),
    ("Hugging Face", "shuffled"),
]


def folder_of(host, loader):
    return Path(__file__).with_name("version-1") / f"{host} {loader}".lower().replace(" ", "-")


@pytest.mark.parametrize(("host", "loader"), SAVED)
def test_it_goes_on_as_an_unbroken_run_and_saves_what_resumes_again(tmp_path, host, loader):
    def runs():
        run = partial(train, host, make_loader=LOADERS[loader], epochs=3)
        first = run(tmp_path / "a", settings={"init_from": folder_of(host, loader)}, last_step=15)
        return run(tmp_path / "whole"), first, run(tmp_path / "a", seed=2)

    ((whole, first, second),) = on_ranks(1, runs)
    compared = "examples" if loader == "stateful" else "seen"  # It had drawn once too often.
    assert first[compared] + second[compared] == whole[compared][13:]
    assert first["warnings"] == second["warnings"] == []
