"""An unchanged file comes from the bucket's own copy."""

import mmap

import numpy as np
import pytest
from runs import Run, command

BACKBONE_BYTES = 9 << 20


class Traffic:
    def __init__(self, relay, refusal=None):
        self.sizes, self.copies, self.refusal = [], [], refusal
        relay.rule = self.count

    def count(self, exchange):
        self.sizes.append(len(exchange.body))
        if "x-amz-copy-source" in exchange.headers:
            self.copies.append(exchange.path)
            if self.refusal:
                return exchange.refuse(*self.refusal)
        return exchange.forward()

    def backbones_sent(self):
        return sum(self.sizes) // BACKBONE_BYTES


def fine_tuning(place, seed, **settings):
    """It has saved step 1."""
    run = Run(place, None, **settings)
    run.backbone = np.random.default_rng(seed).integers(0, 256, BACKBONE_BYTES, np.uint8)
    run.track(frozen={"backbone": run.backbone})
    run.resume()
    run.train(1)
    return run


def damage_on_the_servers_disk(server, mark):
    """Flips a bit where `mark` is stored. The object keeps its ETag."""
    for volume in sorted(server.folder.glob("*.dat"), key=lambda each: -each.stat().st_mtime):
        with volume.open("r+b") as file, mmap.mmap(file.fileno(), 0) as stored:
            if (place := stored.rfind(mark)) >= 0:
                stored[place] ^= 1
                return
    pytest.fail("the server does not store these bytes as they are")


def test_it_is_not_sent_again_and_outlives_its_original(mirror, relay):
    with fine_tuning(f"{mirror.address}/a b+é", seed=1, keep_last=1) as run:
        traffic = Traffic(relay)
        run.train(2, 3)
    assert traffic.backbones_sent() == 0
    assert [event.step for event in run.heard("pruned")] == [1, 2]
    assert command("verify", run.folder).returncode == 0


def test_damage_that_the_server_has_not_noticed_is_reported_and_not_passed_on(mirror):
    with fine_tuning(mirror.address, seed=2) as run:
        damage_on_the_servers_disk(mirror.server, run.backbone[-64:].tobytes())
        run.train(2)
    assert [event.step for event in run.heard("warning")] == [1]
    assert command("verify", f"{mirror.address}/step-00000002").returncode == 0


def test_a_store_that_refuses_a_copy_gets_uploads_and_is_not_asked_again(mirror, relay):
    with fine_tuning(mirror.address, seed=3) as run:
        traffic = Traffic(relay, refusal=(403, "AccessDenied"))
        run.train(2, 3)
    assert traffic.backbones_sent() == 2
    assert {path.split("/")[3] for path in traffic.copies} == {"step-00000002"}
    assert not run.heard("warning")
    assert mirror.server.unfinished(mirror.prefix) == []
