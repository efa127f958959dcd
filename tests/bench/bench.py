"""Measures stepkeep beside its peers and the machine's limits. Run it as ./dev bench."""

import argparse
import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import fine_tuning
import measure
import python_state
import reading
import torch
from contenders import OURS, PEERS, DcpAsyncSave, Stepkeep
from limits import measure_limits
from machine import CORES, processor
from many_parameters import measure_resume
from report import SCALING, Report
from workload import SIZES, Workload

FEATURES = [fine_tuning, python_state, reading]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small", help="of GPT-2 (default: small)")
    parser.add_argument("--device", default="cpu", help="such as cuda:0 (default: cpu)")
    parser.add_argument("--dir", type=Path, default="build", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="WORD", help="in rows' or features' names"
    )
    parser.add_argument("--loop-rounds", type=int, default=5, help="those that also time training")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    return parser.parse_args()


@contextmanager
def scratch_in(parent):
    with TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        yield Path(folder).resolve()


def is_wanted(options, name):
    return any(word in name for word in options.only)


def run_round(work, options, with_loop):
    """Yields a row's name and figures, for each row in turn."""
    scratch, wanted = partial(scratch_in, options.dir), partial(is_wanted, options)
    on_gpu = work.device.type == "cuda"
    for kind in OURS + PEERS:
        if wanted(kind.name):
            with scratch() as folder:
                yield kind.name, measure.measure_contender(kind, work, folder)
        if wanted(kind.name) and kind in (Stepkeep, DcpAsyncSave):
            with scratch() as folder:
                yield kind.name, measure.measure_early_save(kind, work, folder)
            if with_loop and not on_gpu:
                with scratch() as folder:
                    yield kind.name, measure.measure_loop(kind, work, folder)
        if wanted(kind.name) and kind.warms_up and with_loop and on_gpu:
            with scratch() as folder:
                yield kind.name, measure.measure_gpu_loop(kind, work, folder)
    with scratch() as folder:
        measure.settle(work)
        yield from measure_limits(work, folder).items()
    if not wanted(SCALING):
        return
    with scratch() as folder:
        yield SCALING, {"idle step": measure.measure_idle_step(folder)}
    few = 100 if options.size == "tiny" else 10_000
    with scratch() as folder:
        yield SCALING, {"partial read": measure.measure_partial_read(folder)}
    with scratch() as folder:
        yield SCALING, measure_resume(folder, 2 * few)
    for figure, count, elements in [
        ("few bytes", 100, work.bytes // 4000),
        ("many bytes", 100, work.bytes // 400),
        ("few tensors", few, 16),
        ("many tensors", 10 * few, 16),
    ]:
        with scratch() as folder:
            yield SCALING, {figure: measure.measure_round_trip(folder, count, elements)}


def main():
    options = parse_arguments()
    warnings.filterwarnings("ignore", module="torch.distributed")
    work = Workload(SIZES[options.size], options.device)
    samples = defaultdict(lambda: defaultdict(list))
    ratios = []
    for number in range(options.rounds):
        for row, figures in run_round(work, options, number < options.loop_rounds):
            print(f"round {number + 1}: {row}", file=sys.stderr)
            for figure, value in figures.items():
                samples[row][figure].append(value)
        for feature in FEATURES:
            if is_wanted(options, feature.__name__):
                print(f"round {number + 1}: {feature.__name__}", file=sys.stderr)
                with scratch_in(options.dir) as folder:
                    ratios += feature.measure(folder, options.size == "tiny")

    report = Report(samples, work.bytes, ratios)
    print(
        f"GPT-2 {options.size} with Adam on {options.device}: {len(work.state)} tensors, "
        f"{work.bytes / 1e9:.3g} GB. {CORES} cores of {processor()}, torch {torch.__version__}. "
        f"Medians and ranges of {options.rounds} rounds."
    )
    print("", report.figures(), "", report.targets(), sep="\n")
    if options.chart:
        options.chart.write_text(report.chart())


if __name__ == "__main__":
    main()
