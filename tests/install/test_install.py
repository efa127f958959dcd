"""stepkeep as a dependency of a project outside its tree."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ["PROGRAM"])
HERE = Path(__file__).parent
SOURCE = HERE.parents[1]
CACHE = {
    line.partition(":")[0]: line.partition("=")[2]
    for line in (BUILD / "CMakeCache.txt").read_text().splitlines()
}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def configure(folder, *definitions):
    source = shutil.copytree(HERE / "consumer", folder / "source")
    inherited = [f"-D{key}={CACHE[key]}" for key in ("CMAKE_CXX_COMPILER", "CMAKE_C_COMPILER")]
    paths = {
        "CMAKE_PREFIX_PATH": CACHE.get("CMAKE_PREFIX_PATH", ""),
        "CMAKE_EXPORT_COMPILE_COMMANDS": 1,
    }
    inherited += [f"-D{key}={value}" for key, value in paths.items()]
    run(CACHE["CMAKE_COMMAND"], "-S", source, "-B", folder / "build", *inherited, *definitions)
    return folder / "build"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """CPack's archive, unpacked where no install ever went."""
    folder = tmp_path_factory.mktemp("package")
    run(CACHE["CMAKE_CPACK_COMMAND"], "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    (archive,) = folder.glob("stepkeep-*.tar.gz")
    run("tar", "xf", archive, cwd=folder)
    return (folder / archive.name.removesuffix(".tar.gz")).rename(folder / "moved")


def test_every_component_and_the_command_work_from_a_moved_package(prefix, tmp_path, no_s3_server):
    build = configure(tmp_path, f"-Dstepkeep_ROOT={prefix}")
    run(CACHE["CMAKE_COMMAND"], "--build", build)
    assert [run(build / "count", cwd=tmp_path) for _ in range(2)] == ["1\n", "2\n"]
    listing = json.loads(run(build / "list", cwd=tmp_path))
    assert [info["step"] for info in listing] == [1, 2]
    listed = json.loads(run(prefix / "bin/stepkeep", "ls", "--json", tmp_path / "run"))
    assert [each.pop("cost")["saves"] for each in listed] == [1, 2]
    assert listed == listing
    if list(BUILD.glob("lib/libstepkeep_libtorch.*")):
        run(build / "sample")
    if list(BUILD.glob("lib/libstepkeep_torchscript.*")):
        run(build / "script")
    if list(BUILD.glob("lib/libstepkeep_s3.*")):
        for command in (
            [build / "count", "mirror=s3://bucket/run"],
            [prefix / "bin/stepkeep", "ls", "s3://bucket/run"],
        ):
            result = subprocess.run(
                command, capture_output=True, text=True, check=False, cwd=tmp_path, env=no_s3_server
            )
            assert "curlCode: 7" in result.stderr
    for file in [*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")]:
        assert str(SOURCE) not in file.read_text(), file


def test_pkg_config_builds_a_program_with_the_systems_compiler(prefix, tmp_path):
    (file,) = prefix.rglob("stepkeep.pc")
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", file))
    strict = ["-std=c99", "-Wall", "-Wpedantic", "-Werror"]
    # conda's compiler would find DLPack and OpenSSL in conda's environment by itself.
    compiler = shutil.which("cc", path=os.defpath) or CACHE["CMAKE_C_COMPILER"]
    plain = {"cwd": tmp_path, "env": {"PATH": os.defpath}}
    run(compiler, *strict, SOURCE / "samples/train_c/minimal.c", *flags, **plain)
    assert "began after step 0," in run("./a.out", **plain)
    assert "began after step 300," in run("./a.out", **plain)


def test_as_a_subproject_it_adds_only_libraries_and_no_flags(tmp_path):
    build = configure(tmp_path, f"-DSOURCE_DIR={SOURCE}")
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in entries}
    assert SOURCE / "src/run/checkpointer.cpp" in commands
    for folder in ("tests", "samples", "src/cli"):
        assert not [file for file in commands if file.is_relative_to(SOURCE / folder)]
    flags = commands[tmp_path / "source/count.cpp"].split()
    assert not [flag for flag in flags if flag.startswith(("-W", "-O", "-f", "-DNDEBUG"))]
    assert not any("-Werror" in command for command in commands.values())
