"""Each host resumes each kind of loader exactly, on one rank and on two.

A covering subset runs by default, and the whole table with STEPKEEP_LONG_TESTS=1.
"""

import os
from collections import Counter
from functools import partial

import pytest
from data_hosts import HOSTS, LOADERS, OTHER, on_ranks, train

IS_LONG = bool(os.environ.get("STEPKEEP_LONG_TESTS"))
COMBINED = [name for name in LOADERS if name.startswith(("min_size", "max_size", "sequential"))]
NOT_OFFERED = {
    "Hugging Face": COMBINED,
    "Lightning": ["sequential"],
    "pytorch_lightning": ["sequential"],
}


def cells():
    """The subset has each loader under several hosts, and each host on either count of ranks."""
    for row, host in enumerate(HOSTS):
        for column, loader in enumerate(LOADERS):
            for ranks in () if loader in NOT_OFFERED.get(host, ()) else (1, 2):
                is_chosen = (row + column) % 4 == 0 if ranks == 2 else (row + column) % 2 == 1
                is_twin = host == "pytorch_lightning" and column % 4 != 1
                if IS_LONG or (is_chosen and not is_twin):
                    yield host, loader, ranks


def check_resumes(folder, host, make_loader, ranks, **options):
    def runs():
        run = partial(train, host, make_loader=make_loader, **options)
        whole = run(folder / "whole", settings={"every_steps": 1})
        accumulation = options.get("accumulation", 1)
        batches = len(whole["seen"]) // 2
        last = -(-batches // accumulation)
        resumed = {}
        stops = {1, last - 1, last, last + 1} | ({2, last + 2} if IS_LONG else set())
        for step in sorted(stops & set(range(1, 2 * last))):
            start = {"init_from": folder / f"whole/step-{step:08d}"}
            used = step * accumulation if step < last else batches + (step - last) * accumulation
            resumed[used] = run(folder / str(step), settings=start, seed=1)
        return whole, resumed

    outcomes = on_ranks(ranks, runs)
    for whole, resumed in outcomes:
        assert whole["warnings"] == [] and len(resumed) >= 3
        for used, run in resumed.items():
            assert run["examples"] == whole["examples"][used:], used
            assert run["seen"] == whole["seen"][used:], used
            assert (run["weights"], run["warnings"]) == (whole["weights"], []), used
    return [whole for whole, _ in outcomes]


@pytest.mark.parametrize(("host", "loader", "ranks"), list(cells()))
def test_a_run_stopped_anywhere_has_the_examples_draws_and_weights_of_an_unbroken_one(
    tmp_path, host, loader, ranks
):
    unbroken = check_resumes(tmp_path, host, LOADERS[loader], ranks)
    batches = len(unbroken[0]["examples"]) // 2
    epochs = [[run["examples"][at : at + batches] for run in unbroken] for at in (0, batches)]
    for epoch in epochs:
        # A rank's last batch may be padded, and the second dataset may cycle.
        own = [[each for each in own if each[0] < OTHER][:-1] for own in epoch]
        used = Counter(
            number for each in own for batch in each for number in batch if number < OTHER
        )
        assert max(used.values()) == 1
    assert epochs[0] != epochs[1] or loader.startswith("stream with state")


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        ("shuffled", {"split_batches": True}),
        ("shuffled", {"dispatch_batches": True}),
        ("shuffled", {"use_seedable_sampler": True}),
        ("stream", {"dispatch_batches": False}),
    ],
    ids=str,
)
def test_accelerates_other_ways_to_divide_the_data(tmp_path, loader, options):
    check_resumes(tmp_path, "Accelerate", LOADERS[loader], 2, accelerate=options, size=21)


@pytest.mark.parametrize("host", ["Lightning", "Hugging Face"])
def test_a_trainer_that_accumulates(tmp_path, host):
    check_resumes(tmp_path, host, LOADERS["workers"], 1, accumulation=3)


@pytest.mark.parametrize(
    ("host", "loader"),
    [
        ("Lightning", "shuffled"),
        ("Lightning", "persistent workers"),
        ("Lightning", "max_size_cycle"),
        ("Lightning", "stateful"),
        ("Hugging Face", "shuffled"),
        ("Hugging Face", "workers"),
        ("Hugging Face", "stream in workers"),
    ],
)
def test_following_a_loader_changes_no_draw_of_the_stock_trainer(tmp_path, host, loader):
    run = partial(train, host, tmp_path, LOADERS[loader])
    assert on_ranks(1, run) == on_ranks(1, partial(run, settings=None))
