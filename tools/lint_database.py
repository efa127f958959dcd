"""Writes the build's commands for clang-tidy into the folder that is given.

Clang cannot read GCC's precompiled headers, and parsing is most of its time. So this compiles those
of the given files again, with Clang.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HEADER = re.compile(r" -include (\S*cmake_pch\.hxx)")
FEWEST_USERS = 2  # For one file, compiling the header takes longer than it saves.
# conda's g++ searches its environment by itself, so the commands do not name that folder.
INCLUDES = f"-idirafter{os.environ.get('CONDA_PREFIX', '/usr')}/include"


def precompile(entry: dict[str, str], header: str, output: Path) -> None:
    # Without CMake's pragma, which would hide the findings in the project's own headers.
    copy = output.with_suffix(".hpp")
    copy.write_text("".join(re.findall(r"#include .*\n", Path(header).read_text())))
    compiler, *words = shlex.split(HEADER.sub("", entry["command"]))
    options = words[: words.index("-o")]
    # As in clang-tidy, the compiler's own folder is where the standard library is looked for.
    clang = ["clang-22", "--driver-mode=g++", "-ccc-install-dir", str(Path(compiler).parent)]
    rest = ["-fpch-instantiate-templates", "-x", "c++-header", str(copy), "-o", str(output)]
    subprocess.run([*clang, *options, "-D__clang_analyzer__", *rest], check=True)


def main(folder: Path, files: list[str]) -> None:
    wanted = {Path(each).resolve() for each in files}
    entries = json.loads((folder.parent / "compile_commands.json").read_text())
    entries = [each for each in entries if Path(each["file"]) in wanted]
    users = Counter(header for each in entries for header in HEADER.findall(each["command"]))
    outputs: dict[str, Path] = {}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = []
        for entry in entries:
            entry["command"] = entry["command"].replace(" -o ", f" {INCLUDES} -o ", 1)
            found = HEADER.search(entry["command"])
            if not found or users[found[1]] < FEWEST_USERS:
                entry["command"] = HEADER.sub("", entry["command"])
                continue
            if found[1] not in outputs:
                outputs[found[1]] = folder.resolve() / f"{len(outputs)}.pch"
                jobs.append(pool.submit(precompile, dict(entry), found[1], outputs[found[1]]))
            entry["command"] = HEADER.sub(f" -include-pch {outputs[found[1]]}", entry["command"])
        for job in jobs:
            job.result()
    (folder / "compile_commands.json").write_text(json.dumps(entries, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
