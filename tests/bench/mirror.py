"""Times a checkpoint's upload and download beside rclone's, on a SeaweedFS that it starts."""

import argparse
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from machine import CORES, make_durable, peak_memory, processor, reset_peak_memory, timed
from workload import SIZES, Workload

import stepkeep

sys.path.append(str(Path(__file__).parents[1] / "s3"))
from seaweed import BUCKET, Seaweed, isolate


def parse_arguments():
    parser = argparse.ArgumentParser(prog="./dev bench mirror", description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small", help="of GPT-2 (default: small)")
    parser.add_argument("--dir", type=Path, default="build", help="for the runs and the server")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def run_stepkeep(work, folder, prefix, kind):
    """Returns the one event of that kind: from a save if the prefix is empty, else a resume."""
    events = []
    os.sync()
    with stepkeep.Checkpointer(folder, mirror=f"s3://{BUCKET}/{prefix}", quiet=True) as run:
        run.add_listener(events.append)
        run.track(model=work.model, optimizer=work.optimizer)
        if run.on_train_begin().step == 0:
            run.on_step_end(1)
    (event,) = [event for event in events if event.kind == kind]
    return event


def save_straight(work, dir):
    """Returns the seconds to the commit and of a resume, and the most memory that the save took."""
    os.sync()
    resident = reset_peak_memory()
    with stepkeep.Checkpointer(dir, quiet=True) as run:
        run.track(model=work.model, optimizer=work.optimizer)
        run.on_train_begin()
        saving = timed(lambda: (run.save(1), run.wait()))
    memory = peak_memory() - resident
    with stepkeep.Checkpointer(dir, quiet=True) as run:
        run.track(model=work.model, optimizer=work.optimizer)
        return saving, timed(run.on_train_begin), memory


def run_rclone(source, target):
    command = ["rclone", "copy", "--config=", "--s3-provider=SeaweedFS", "--s3-env-auth"]
    command += [f"--s3-endpoint={os.environ['AWS_ENDPOINT_URL']}", "--quiet", source, target]
    os.sync()
    return timed(lambda: subprocess.run(command, check=True))


def run_round(work, folder):
    """Yields a direction, a tool and its seconds. Every round has a new, empty server."""
    (folder / "server").mkdir()
    server = Seaweed(folder / "server")
    isolate(server.endpoint)
    theirs = f":s3:{BUCKET}/theirs"
    with server:
        yield "Upload", "stepkeep", run_stepkeep(work, folder / "run", "ours", "uploaded").seconds
        (checkpoint,) = folder.glob("run/step-*")
        saving, resuming, memory = save_straight(work, f"s3://{BUCKET}/home")
        yield "Upload", "stepkeep, `dir` in the bucket", saving
        yield "Upload", "rclone", run_rclone(checkpoint, theirs)
        yield "Download", "stepkeep, `dir` in the bucket", resuming
        more = memory - save_straight(work, folder / "home")[2]
        print(
            f"A save to the bucket takes {more >> 20} MiB more than one to a folder (target 256)."
        )
        shutil.rmtree(folder / "run")
        download = run_stepkeep(work, folder / "run", "ours", "downloaded")
        yield "Download", "stepkeep", download.seconds
        shutil.rmtree(folder / "run")
        seconds = run_rclone(theirs, folder / "copy")
        yield "Download", "rclone", seconds
        yield "Download", "rclone, then fsync", seconds + timed(make_durable, folder / "copy")


def main():
    options = parse_arguments()
    work = Workload(SIZES[options.size], "cpu")
    samples = defaultdict(list)
    for number in range(options.rounds):
        with TemporaryDirectory(prefix="bench-", dir=options.dir) as folder:
            for direction, tool, seconds in run_round(work, Path(folder).resolve()):
                print(f"round {number + 1}: {direction}, {tool}: {seconds:.2f} s", file=sys.stderr)
                samples[direction, tool].append(seconds)

    print(
        f"GPT-2 {options.size} with Adam, {work.bytes / 1e9:.3g} GB. {CORES} cores of "
        f"{processor()}, shared with the server. Medians and ranges of {options.rounds} rounds.\n"
    )
    print("| | Tool | Seconds | Times rclone's |\n| --- | --- | --- | --- |")
    for (direction, tool), times in samples.items():
        ratio = median(times) / median(samples[direction, "rclone"])
        spread = f"{median(times):.2f} ({min(times):.2f} to {max(times):.2f})"
        print(f"| {direction} | {tool} | {spread} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
