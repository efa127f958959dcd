"""The wheel, installed into a fresh environment outside the checkout.

It is packed by the real pyproject.toml and install rules around this build's library and command.
With WHEEL_FROM set to a folder or a git URL, pip builds it from there, as it does for a user.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy
import pytest

HERE = Path(__file__).parent
SOURCE = HERE.parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
HAS_S3 = any(Path(os.environ.get("PROGRAM", SOURCE / "build")).glob("lib/libstepkeep_s3.so.*"))
OFFLINE = ["--no-build-isolation", "--no-index"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    if "WHEEL_FROM" in os.environ:
        arguments = [os.environ["WHEEL_FROM"]]
    else:
        settings = [
            f"cmake.source-dir={HERE / 'prebuilt'}",
            f"cmake.define.BUILT={os.environ['PROGRAM']}",
            "build.targets=all",
        ]
        arguments = [*OFFLINE, *(f"--config-settings={setting}" for setting in settings), SOURCE]
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, *arguments)
    (file,) = folder.iterdir()
    return file


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs a command as one who has only the wheel and NumPy."""
    folder = tmp_path_factory.mktemp("user")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    run(*PIP, "--python", folder / "venv/bin/python", "install", "--no-deps", "--no-index", wheel)
    (packages,) = folder.glob("venv/lib/python*.*[0-9][0-9]/site-packages")
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    shutil.copy(SOURCE / "samples/train_numpy/train.py", folder)
    path = {"PATH": str(folder / "venv/bin")}
    return lambda *command, **variables: run(*command, cwd=folder, env=path | variables)


def test_one_wheel_for_every_python_has_the_version_of_the_command(wheel, installed):
    version = installed("stepkeep", "--version").split()[-1]
    assert wheel.name == f"stepkeep-{version}-py3-none-linux_{os.uname().machine}.whl"


def test_it_holds_the_package_the_library_and_the_command_and_no_more(wheel):
    release = "-".join(wheel.name.split("-")[:2])
    package = SOURCE / "adapters/python"
    expected = {str(file.relative_to(package)) for file in package.glob("stepkeep/**/*.py")}
    expected |= {"stepkeep/py.typed", "stepkeep/libstepkeep.so", f"{release}.data/scripts/stepkeep"}
    with zipfile.ZipFile(wheel) as archive:
        files = {entry.filename for entry in archive.infolist() if not entry.is_dir()}
    if HAS_S3:
        name = f"libstepkeep_s3.so.{wheel.name.split('-')[1]}"
        expected |= {f"stepkeep/{name}", f"{release}.data/data/lib/{name}"}
    assert {name for name in files if not name.startswith(f"{release}.dist-info/")} == expected


def test_its_programs_need_no_path_of_the_builder_and_no_libstdcxx(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    (command,) = tmp_path.glob("*.data/scripts/stepkeep")
    for program in (command, tmp_path / "stepkeep/libstepkeep.so"):
        needs = run("readelf", "--dynamic", program)
        assert "libcrypto.so.3" in needs
        assert "libstdc++" not in needs and "libaws" not in needs
        if not (HAS_S3 and program == command):  # That one keeps the way to the SDK's OpenSSL.
            assert "RPATH" not in needs and "RUNPATH" not in needs


def test_the_sample_resumes_exactly_without_torch_and_the_command_reads_its_run(installed):
    def train(folder, steps):
        return installed("python", "train.py", "--dir", folder, "--steps", str(steps))

    stopped = train("resumed", 130)
    assert train("resumed", 0) == stopped
    assert train("resumed", 250) == train("unbroken", 250)
    listing = json.loads(installed("stepkeep", "ls", "--json", "resumed"))
    assert [info["step"] for info in listing] == [200, 250]


@pytest.mark.skipif(not HAS_S3, reason="built without the AWS SDK")
def test_the_package_and_the_command_find_the_s3_part(installed, no_s3_server):
    code = """if True:
        import subprocess, stepkeep
        subprocess.run(["stepkeep", "ls", "s3://bucket/run"], stderr=1)
        checkpoints = stepkeep.Checkpointer("mirrored", mirror="s3://bucket/run")
        checkpoints.track(counts={"steps": 0})
        try:
            checkpoints.on_train_begin()
        except stepkeep.IoError as error:
            print(error)
    """
    assert installed("python", "-c", code, **no_s3_server).count("curlCode: 7") == 2


def test_a_build_without_its_headers_names_each_missing_one(tmp_path):
    absent = [f"cmake.define.CMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("dlpack", "CLI11")]
    command = [*PIP, "wheel", "--no-deps", *OFFLINE, "--wheel-dir", tmp_path, SOURCE]
    command += [f"--config-settings={setting}" for setting in absent]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "Not found: dlpack, CLI11." in result.stdout + result.stderr
