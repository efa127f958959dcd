"""ResumableLoader gives the batches of an unbroken run, wherever that run is cut."""

import copy
import itertools
import random
import signal
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import train_with_workers
from torch.utils import data

import stepkeep
from stepkeep.loader import ResumableLoader

pytestmark = pytest.mark.filterwarnings("error:the loader")

SIZE, EPOCHS = 14, 3


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


class Augmented(data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


class OwnNoise(Augmented):
    def __init__(self):
        self.noise = np.random.default_rng(1)

    def __getitem__(self, index):
        return torch.tensor([index, self.noise.random()])


class Stream(data.IterableDataset):
    """Draws for each example, as a shuffle buffer does."""

    def __iter__(self):
        worker = data.get_worker_info()
        left = list(range(SIZE))[worker.id :: worker.num_workers] if worker else list(range(SIZE))
        while left:
            yield torch.tensor([left.pop(random.randrange(len(left))), *draws()])


class Buckets:
    """A batch sampler that draws as it goes, from a generator that training uses too."""

    def __iter__(self):
        for start in range(0, SIZE, 4):
            yield (start + torch.randperm(min(4, SIZE - start))).tolist()


class CountsItsEpochs:
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(SIZE), SIZE))


class ShufflesInPlace:
    def __init__(self):
        self.indices = list(range(SIZE))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class CountsItsPasses(data.IterableDataset):
    def __init__(self):
        self.passes, self.shards = 0, [range(at, SIZE, 3) for at in range(3)]

    def __iter__(self):
        random.Random(self.passes).shuffle(self.shards)
        worker = data.get_worker_info()
        for number in itertools.chain(*self.shards):
            yield torch.tensor([number, self.passes, worker.seed % 1000 if worker else 0, *draws()])
        self.passes += 1


class OpensShards(Augmented):
    """Without its rows, the number of the open shard must not come back."""

    shard, rows, is_ready = -1, None, False

    def __getitem__(self, index):
        if not self.is_ready:
            self.cache, self.is_ready = {}, True
        if self.shard != index // 7:
            self.shard, self.rows = index // 7, list(range(index // 7 * 7, SIZE))
        return self.cache.setdefault(index, torch.tensor([self.rows[index % 7]]))


def generator():
    return torch.Generator().manual_seed(5)


def loader(dataset=None, **options):
    return data.DataLoader(dataset or Augmented(), **{"batch_size": 4} | options)


LOADERS = {
    "in order": lambda: loader(),
    "shuffled": lambda: loader(shuffle=True),
    "own generator": lambda: loader(shuffle=True, generator=generator(), drop_last=True),
    "sampler's generator": lambda: loader(
        sampler=data.RandomSampler(range(SIZE), True, 70, generator()), batch_size=20
    ),
    "weighted": lambda: loader(sampler=data.WeightedRandomSampler(range(SIZE), SIZE)),
    "distributed": lambda: loader(sampler=data.DistributedSampler(range(SIZE), 2, 1), batch_size=2),
    "self-counting sampler": lambda: loader(sampler=CountsItsEpochs()),
    "sampler that shuffles in place": lambda: loader(sampler=ShufflesInPlace()),
    "dataset with a cache": lambda: loader(OpensShards()),
    "unbatched": lambda: loader(sampler=data.SubsetRandomSampler([1, 5, 7]), batch_size=None),
    "dataset's generator": lambda: loader(OwnNoise(), shuffle=True),
}
DRAWING_AS_THEY_GO = {
    "batch sampler": lambda: data.DataLoader(Augmented(), batch_sampler=Buckets()),
    "stream": lambda: loader(Stream()),
    "stream that counts its passes": lambda: loader(CountsItsPasses()),
}
WITH_WORKERS = {
    "workers": lambda: loader(shuffle=True, num_workers=2, prefetch_factor=1),
    "persistent": lambda: loader(shuffle=True, num_workers=2, persistent_workers=True),
    "persistent, own generator": lambda: loader(
        shuffle=True, generator=generator(), num_workers=1, persistent_workers=True
    ),
    "batch sampler in workers": lambda: data.DataLoader(
        Augmented(), batch_sampler=Buckets(), num_workers=1, prefetch_factor=1
    ),
    "stream in workers": lambda: loader(Stream(), num_workers=2),
    "stream in persistent workers": lambda: loader(
        CountsItsPasses(), batch_size=7, num_workers=2, persistent_workers=True
    ),
    "out of order": lambda: loader(num_workers=2, in_order=False),
}


def train(batches, first_epoch=0):
    """Yields at each point where a save can be: the epoch to resume, and what just happened."""
    for epoch in range(first_epoch, EPOCHS):
        if hasattr(batches.sampler, "set_epoch"):
            batches.sampler.set_epoch(epoch)
        for batch in batches:
            yield epoch, (batch.tolist(), draws())
        yield epoch + 1, ("evaluation", draws())


def snapshot(batches):
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()
    return copy.deepcopy(batches.state_dict()), generators


def resumed(make, saved):
    seed(99)
    batches = ResumableLoader(make())
    state, generators = saved
    batches.load_state_dict(state)
    torch.set_rng_state(generators[0])
    random.setstate(generators[1])
    np.random.set_state(generators[2])
    return batches


def unbroken(make):
    seed(0)
    batches = ResumableLoader(make())
    return zip(*[(point, snapshot(batches)) for point in train(batches)], strict=True)


def check_every_cut(make):
    history, saves = unbroken(make)
    assert len(history) >= 4 * EPOCHS
    for cut, ((epoch, _), saved) in enumerate(zip(history, saves, strict=True), 1):
        assert tuple(train(resumed(make, saved), epoch)) == history[cut:], cut


@pytest.mark.parametrize("kind", LOADERS | DRAWING_AS_THEY_GO | WITH_WORKERS)
def test_a_run_cut_anywhere_goes_on_with_the_same_batches_and_draws(kind):
    check_every_cut((LOADERS | DRAWING_AS_THEY_GO | WITH_WORKERS)[kind])


def test_what_a_dataset_counts_in_its_workers_is_rebuilt():
    class Counting(Augmented):
        loaded = 0

        def __getitem__(self, index):
            self.loaded += 1
            return torch.tensor([index, self.loaded])

    check_every_cut(lambda: loader(Counting(), num_workers=1))


@pytest.mark.parametrize("kind", LOADERS)
def test_wrapping_changes_no_batch_and_no_draw(kind):
    history, _ = unbroken(LOADERS[kind])
    seed(0)
    assert tuple(train(LOADERS[kind]())) == history


@pytest.mark.parametrize("persistent", [False, True])
def test_wrapping_changes_no_draw_of_workers_that_the_user_seeds(persistent):
    def make():
        workers = {"num_workers": 2, "persistent_workers": persistent, "worker_init_fn": seed}
        return loader(shuffle=True, **workers)

    history, _ = unbroken(make)
    seed(0)
    assert tuple(train(make())) == history


def test_no_two_examples_get_the_same_augmentation_from_persistent_workers():
    seed(0)
    batches = ResumableLoader(loader(num_workers=2, persistent_workers=True))
    noise = torch.cat([batch[:, 1:] for _ in range(EPOCHS) for batch in batches])
    assert noise.unique().numel() == EPOCHS * SIZE * 3


@pytest.mark.parametrize("kind", ["shuffled", "own generator", "stream", "persistent"])
@pytest.mark.parametrize("batches_between", [0, 1])
def test_a_run_killed_again_and_again_soon_after_each_resume(kind, batches_between):
    make = (LOADERS | DRAWING_AS_THEY_GO | WITH_WORKERS)[kind]
    history, saves = unbroken(make)
    cut, saved = 1, saves[0]
    for _ in range(7):
        batches = resumed(make, saved)
        points = tuple(itertools.islice(train(batches, history[cut - 1][0]), batches_between))
        assert points == history[cut : cut + batches_between]
        cut, saved = cut + batches_between, snapshot(batches)
    assert tuple(train(resumed(make, saved), history[cut - 1][0])) == history[cut:]


@pytest.mark.parametrize("workers", [0, 2])
def test_of_the_used_batches_only_the_last_is_loaded_again(workers):
    loads = torch.zeros(SIZE, dtype=torch.int32).share_memory_()

    class Counted(Augmented):
        def __getitem__(self, index):
            loads[index] += 1
            return super().__getitem__(index)

    def make():
        return loader(Counted(), num_workers=workers)

    _, saves = unbroken(make)
    loads.zero_()
    list(resumed(make, saves[2]))
    assert loads.tolist() == [0] * 8 + [1] * 6


def test_another_count_of_workers_gives_the_same_examples():
    history, saves = unbroken(lambda: loader(range(SIZE), shuffle=True, num_workers=2))
    batches = resumed(lambda: loader(range(SIZE), shuffle=True, num_workers=1), saves[0])
    assert tuple(train(batches)) == history[1:]


def test_workers_see_the_dataset_itself_and_run_the_users_init():
    class Marked(Augmented):
        def __getitem__(self, index):
            return self.mark

    def mark(worker):
        data.get_worker_info().dataset.mark = worker + 5

    batches = ResumableLoader(loader(Marked(), num_workers=2, worker_init_fn=mark))
    assert [batch[0].item() for batch in batches] == [5, 6, 5, 6]


def test_spawned_workers_give_the_same_batches_as_forked_ones():
    def batches(start):
        seed(0)
        plain = loader(train_with_workers.Noisy(), num_workers=1, multiprocessing_context=start)
        return [batch.tolist() for batch in ResumableLoader(plain)]

    assert batches("spawn") == batches("fork")


@pytest.mark.parametrize("made_in_hook", [False, True])
def test_lightning_can_give_it_a_distributed_sampler(made_in_hook):
    utilities = pytest.importorskip("lightning.pytorch.utilities.data")
    from lightning.fabric.utilities.data import _replace_dunder_methods

    with _replace_dunder_methods(data.DataLoader, "dataset") if made_in_hook else nullcontext():
        batches = ResumableLoader(loader(range(SIZE), shuffle=True))
    share = data.DistributedSampler(range(SIZE), 2, 1, shuffle=False)
    remade = utilities._update_dataloader(batches, share)
    assert isinstance(remade, ResumableLoader)
    assert [batch.tolist() for batch in remade] == [[1, 3, 5, 7], [9, 11, 13]]


def test_an_epoch_that_the_loop_cuts_short_ends_with_end_epoch():
    batches = ResumableLoader(loader(range(SIZE)))
    next(iter(batches))
    assert len(list(resumed(lambda: loader(range(SIZE)), snapshot(batches)))) == 3
    batches.end_epoch()
    assert len(list(resumed(lambda: loader(range(SIZE)), snapshot(batches)))) == 4


@pytest.mark.parametrize(
    "intrude", [list, lambda batches: batches.load_state_dict(batches.state_dict())]
)
def test_an_evaluation_or_a_restore_inside_the_loop_is_refused(intrude):
    batches = ResumableLoader(loader())
    with pytest.raises(stepkeep.InvalidUseError, match="inside a loop over it"):
        [intrude(batches) for _ in batches]


def test_a_peek_that_costs_the_resumed_epoch_is_refused():
    _, saves = unbroken(loader)
    batches = resumed(loader, saves[0])
    next(iter(batches))
    with pytest.raises(stepkeep.InvalidUseError, match="before its resumed epoch had ended"):
        list(batches)


@pytest.mark.parametrize("kind", ["shuffled", "own generator"])
def test_an_evaluation_through_the_plain_loader_leaves_the_resume_exact(kind):
    def steps(batches):
        for batch in batches:
            yield batch.tolist(), next(iter(batches.loader)).tolist()

    seed(0)
    batches = ResumableLoader(LOADERS[kind]())
    history, saves = zip(*[(step, snapshot(batches)) for step in steps(batches)], strict=True)
    assert tuple(steps(resumed(LOADERS[kind], saves[0]))) == history[1:]


def test_a_sampler_that_cannot_repeat_goes_on_with_the_order_that_it_had():
    class Unseeded:
        def __len__(self):
            return SIZE

        def __iter__(self):
            return iter(np.random.default_rng().permutation(SIZE))

    history, saves = unbroken(lambda: loader(sampler=Unseeded()))
    rest = resumed(lambda: loader(sampler=Unseeded()), saves[6])
    assert tuple(itertools.islice(train(rest, 1), 3)) == history[7:10]


def test_a_curriculum_comes_back_and_a_cache_is_not_saved():
    class Curriculum(OpensShards):
        difficulty = 1.0

        def __getitem__(self, index):
            return super().__getitem__(index) * self.difficulty

    batches = ResumableLoader(loader(Curriculum()))
    list(batches)
    batches.dataset.difficulty = 2.5
    again = resumed(lambda: loader(Curriculum()), snapshot(batches))
    assert vars(again.dataset) == {"difficulty": 2.5}


def test_a_batch_that_another_host_rounds_otherwise_is_no_other_batch():
    def make(scale, folder):
        return lambda: loader([(torch.tensor(at * scale), f"{folder}/{at}") for at in range(SIZE)])

    seed(0)
    next(batches := iter(first := ResumableLoader(make(0.7, "/a")())))
    assert len(list(resumed(make(0.7000001, "/b"), snapshot(first)))) == len(list(batches))


class Shorter(Stream):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 4)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (loader, lambda: loader(sampler=range(SIZE)[::-1]), "did not repeat"),
        (loader, lambda: loader(range(SIZE)), "made another batch"),
        (loader, lambda: loader(range(SIZE + 1)), "had 14 examples, and has 15"),
        (lambda: loader(Stream()), lambda: loader(Shorter()), "did not repeat"),
    ],
)
def test_a_place_that_cannot_be_found_again_is_refused(before, after, words):
    _, saves = unbroken(before)
    with pytest.raises(stepkeep.StateMismatchError, match=f"{words}.*`skip`"):
        list(resumed(after, saves[2]))
    assert list(resumed(after, saves[4]))


@pytest.mark.parametrize("size", [1, 3, 9])
def test_another_batch_size_goes_on_with_the_same_examples(size):
    history, saves = unbroken(lambda: loader(range(SIZE), shuffle=True))
    rest = list(resumed(lambda: loader(range(SIZE), shuffle=True, batch_size=size), saves[0]))
    assert torch.cat(rest).tolist() == [each for _, (batch, _) in history[1:4] for each in batch]
    assert len(rest[0]) == size


def test_what_a_copy_would_not_repeat_is_refused():
    class OwnIteration(data.DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    with pytest.raises(stepkeep.InvalidUseError, match="got list"):
        ResumableLoader([1, 2])
    with pytest.raises(stepkeep.InvalidUseError, match="got OwnIteration"):
        ResumableLoader(OwnIteration(range(4)))


@pytest.mark.parametrize("kind", ["own generator", "dataset's generator", "workers"])
def test_it_and_a_plain_loader_resume_each_other_after_every_step(kind, tmp_path):
    make = (LOADERS | WITH_WORKERS)[kind]
    history, _ = unbroken(make)
    seen = []
    for attempt in range(len(history)):
        seed(attempt)
        batches = stepkeep.ResumableLoader(make()) if attempt % 2 else make()
        with stepkeep.Checkpointer(tmp_path, every_steps=1, keep_last=1) as checkpoints:
            checkpoints.track(loader=batches)
            step = checkpoints.on_train_begin().step
            seen.append(next(train(batches, seen[-1][0] if seen else 0)))
            checkpoints.on_step_end(step + 1)
    assert tuple(seen) == history


@pytest.mark.parametrize(
    ("name", "target", "start", "status", "step"),
    [
        ("SIGTERM", "group", "fork", 0, 4),
        ("SIGTERM", "group", "spawn", 0, 4),
        ("SIGXCPU", "group", "fork", 0, 4),
        ("SIGKILL", "trainer", "fork", -signal.SIGKILL, 2),
    ],
)
def test_a_job_with_workers_is_signalled_and_restarted_at_once(
    name, target, start, status, step, tmp_path
):
    command = [sys.executable, train_with_workers.__file__, tmp_path / "run", name, target, start]
    assert subprocess.call(command, start_new_session=True, timeout=120) == status
    assert (tmp_path / f"run/step-{step:08d}").is_dir()
    resumed_batches, _ = train_with_workers.train(tmp_path / "run")
    assert resumed_batches == train_with_workers.train(tmp_path / "unbroken")[0]


def test_a_program_that_ends_in_mid_epoch_does_not_hang_on_a_fork_servers_worker():
    program = """
import stepkeep, torch
plain = torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="forkserver")
next(batches := iter(stepkeep.ResumableLoader(plain)))
"""
    assert subprocess.call([sys.executable, "-c", program], timeout=120) == 0


def test_a_state_that_is_no_loaders_is_refused_before_any_item_is_restored(tmp_path):
    def begin(tracked, counter):
        with stepkeep.Checkpointer(tmp_path) as checkpoints:
            checkpoints.track(counter=counter, loader=tracked)
            checkpoints.on_train_begin()
            checkpoints.on_step_end(1)

    begin(stepkeep.per_rank({"batches": 1}), {"count": 1})
    counter = {"count": 0}
    with pytest.raises(stepkeep.StateMismatchError, match="something else was saved"):
        begin(ResumableLoader(loader()), counter)
    assert counter == {"count": 0}


@pytest.mark.parametrize(
    "draw",
    [random.random, np.random.rand, lambda: random.gauss(0, 1), np.random.normal],
    ids=["python", "numpy", "python's spare normal", "numpy's spare normal"],
)
def test_the_state_has_the_generators_as_they_were_before_each_batch(draw):
    seed(0)
    batches = iter(followed := ResumableLoader(data.DataLoader(range(SIZE))))
    for draws_now in [True, True, False, True, True, True]:
        draw() if draws_now else None
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        next(batches)
        (mark,) = followed.state_dict()["position"]["marks"]
        assert mark["global"]["python"] == python
        np.testing.assert_equal(mark["global"]["numpy"], numpy)


def test_a_batch_has_the_fingerprint_that_its_values_have_in_numpy():
    def fingerprint(batch):
        followed = ResumableLoader(data.DataLoader([batch], None, collate_fn=lambda each: each))
        next(_batches := iter(followed))
        return followed.state_dict()["position"]["last_batch"]

    whole = torch.arange(40 * 17 * 3).view(40, 17, 3)
    parts = [whole, whole.permute(2, 0, 1), whole[3:, ::2], whole[0, 0, 1], whole[:0], whole > 99]
    parts += [whole[:1].half().expand(20, -1, -1), (whole * 1j).conj(), (whole * 1j).conj().imag]
    for part in parts:
        assert fingerprint(part) == fingerprint(part.numpy(force=True))


def test_a_profiler_sees_each_batch():
    with torch.autograd.profiler.profile() as profile:
        count = len(list(ResumableLoader(loader())))
    assert sum("DataLoader" in each.name for each in profile.function_events) >= count
