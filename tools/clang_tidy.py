"""Runs clang-tidy on the given files, with the commands of the CMake tree that is given first.

Most checks spend their time on the headers, so a folder's files are checked as one unit. A unit is
their joined text, because the analyzer and some checks pass over a file that is only included.
The files of a unit that fails are checked one by one, and only those findings count.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

PRECOMPILED = re.compile(r" -include (\S*cmake_pch\.hxx)")
FEWEST_USERS = 3  # For fewer units, compiling a header takes longer than it saves.
# conda's g++ searches its environment by itself, so the commands do not name that folder.
INCLUDES = f"-idirafter{os.environ.get('CONDA_PREFIX', '/usr')}/include"
# A macro would reach the next file, and a unit can have only one `main`.
STANDS_ALONE = re.compile(r"^ *# *(define|undef)\b|^int main\(", re.MULTILINE)
# At any #undef, readability-duplicate-include forgets what has been included.
SEPARATOR = "#undef STEPKEEP_NEXT_FILE\n"


@dataclass
class Unit:
    files: list[Path]
    command: list[str]  # Without input and output.
    header: str | None  # The one that the build precompiles.


def read_units(tree: Path, wanted: set[Path]) -> list[Unit]:
    groups = defaultdict(list)
    for entry in json.loads((tree / "compile_commands.json").read_text()):
        if (file := Path(entry["file"])) in wanted:
            group = file if STANDS_ALONE.search(file.read_text()) else file.parent
            groups[group, entry["command"].partition(" -o ")[0]].append(file)
    units = []
    for (_, command), files in groups.items():
        header = PRECOMPILED.search(command)
        words = [*shlex.split(PRECOMPILED.sub("", command)), INCLUDES]
        units.append(Unit(files, words, header[1] if header else None))
    return units


def precompile(header: str, users: list[Unit], output: Path) -> None:
    """Clang cannot read GCC's precompiled headers."""
    # Without CMake's pragma, which would hide the findings in the project's own headers.
    copy = output.with_suffix(".hpp")
    copy.write_text("".join(re.findall(r"#include .*\n", Path(header).read_text())))
    compiler, *options = users[0].command
    # As in clang-tidy, the compiler's own folder is where the standard library is looked for.
    clang = ["clang-22", "--driver-mode=g++", "-ccc-install-dir", str(Path(compiler).parent)]
    rest = ["-fpch-instantiate-templates", "-x", "c++-header", str(copy), "-o", str(output)]
    subprocess.run([*clang, *options, "-D__clang_analyzer__", *rest], check=True)
    for unit in users:
        unit.command += ["-include-pch", str(output)]


def precompile_shared(units: list[Unit], scratch: Path, pool: Executor) -> None:
    counts = Counter(unit.header for unit in units)
    jobs = []
    for number, (header, count) in enumerate(counts.items()):
        if header and count >= FEWEST_USERS:
            users = [unit for unit in units if unit.header == header]
            jobs.append(pool.submit(precompile, header, users, scratch / f"{number}.pch"))
    for job in jobs:
        job.result()


def tidy(file: Path, command: list[str], scratch: Path) -> subprocess.CompletedProcess[str]:
    entry = {"directory": str(scratch), "file": str(file), "arguments": [*command, "-c", str(file)]}
    with tempfile.TemporaryDirectory(dir=scratch) as database:
        Path(database, "compile_commands.json").write_text(json.dumps([entry]))
        line = ["clang-tidy-22", "--quiet", "-p", database, str(file)]
        return subprocess.run(line, capture_output=True, text=True, check=False)


def join(files: list[Path], scratch: Path) -> Path:
    """Writes the joined text where the same .clang-tidy files apply as to `files`."""
    relative = files[0].relative_to(Path.cwd())
    joined = Path(tempfile.mkdtemp(dir=scratch)) / relative.with_stem("unit")
    joined.parent.mkdir(parents=True, exist_ok=True)
    for source, target in zip(relative.parents, joined.parents, strict=False):
        if (source / ".clang-tidy").exists():
            shutil.copy(source / ".clang-tidy", target)
    joined.write_text(SEPARATOR.join(file.read_text() for file in files))
    return joined


def is_clean(unit: Unit, scratch: Path) -> bool:
    folder, together = unit.files[0].parent, None
    if len(unit.files) > 1:
        together = tidy(join(unit.files, scratch), [*unit.command, f"-iquote{folder}"], scratch)
        if together.returncode == 0:
            return True
    results = [tidy(file, unit.command, scratch) for file in unit.files]
    failures = [each.stdout + each.stderr for each in results if each.returncode != 0]
    if failures:
        print("".join(failures), flush=True)
    elif together:
        print(f"lint: {folder} is clean, but slow to check, because as one unit it gives")
        print(together.stdout, flush=True)
    return not failures


def main(tree: Path, files: list[str]) -> int:
    wanted = {Path(each).resolve() for each in files}
    units = read_units(tree, wanted)
    # Files that this build leaves out, such as the CUDA part without a toolkit, cannot be checked.
    for file in sorted(wanted.difference(*(unit.files for unit in units))):
        print(f"lint: clang-tidy passes over {os.path.relpath(file)}, which is not in this build")
    scratch = tree.resolve() / "tidy"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    units.sort(key=lambda unit: len(unit.files), reverse=True)  # So no core idles at the end.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        precompile_shared(units, scratch, pool)
        verdicts = list(pool.map(partial(is_clean, scratch=scratch), units))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
