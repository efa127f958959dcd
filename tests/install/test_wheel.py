"""The wheel, installed into a fresh environment outside the checkout.

It is packed by the real pyproject.toml and install rules around this build's library and command, and
then repaired as by `./dev wheel`. Set WHEEL to the path of one that `./dev wheel` made to test that.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy
import pytest
from s3.relay import Relay

HERE = Path(__file__).parent
SOURCE = HERE.parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
HAS_S3 = any(Path(os.environ.get("PROGRAM", SOURCE / "build")).glob("lib/libstepkeep_s3.so.*"))
OFFLINE = ["--no-build-isolation", "--no-index"]

needs_s3 = pytest.mark.skipif(not HAS_S3, reason="built without the AWS SDK")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    if "WHEEL" in os.environ:
        return Path(os.environ["WHEEL"]).absolute()
    packed, repaired = tmp_path_factory.mktemp("packed"), tmp_path_factory.mktemp("repaired")
    settings = [
        f"cmake.source-dir={HERE / 'prebuilt'}",
        f"cmake.define.BUILT={os.environ['PROGRAM']}",
        "build.targets=all",
    ]
    arguments = [*OFFLINE, *(f"--config-settings={setting}" for setting in settings), SOURCE]
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", packed, *arguments)
    # This build has a newer glibc than `./dev wheel`, whose start-up code asks for x86-64-v2.
    options = ["--disable-isa-ext-check", "--zip-compression-level=0", "--wheel-dir", repaired]
    run(sys.executable, SOURCE / "tools/repair_wheel.py", *packed.iterdir(), *options)
    (file,) = repaired.iterdir()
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
    assert wheel.name.startswith(f"stepkeep-{version}-cp311-abi3-manylinux_2_")


def test_it_holds_the_package_the_library_and_the_command_and_no_more(wheel):
    package = SOURCE / "adapters/python"
    expected = {str(file.relative_to(package)) for file in package.glob("**/*.py")}
    expected |= {"stepkeep/py.typed", "stepkeep/libstepkeep.so", "stepkeep/stepkeep"}
    expected |= {"stepkeep/_binding/catcher.abi3.so", "stepkeep/_binding/catcher.pyi"}
    with zipfile.ZipFile(wheel) as archive:
        files = {entry.filename for entry in archive.infolist() if not entry.is_dir()}
    if HAS_S3:
        expected.add(f"stepkeep/libstepkeep_s3.so.{wheel.name.split('-')[1]}")
        assert any(re.search("/licenses/aws-sdk-cpp-.*/LICENSE", name) for name in files)
    assert {name for name in files if not re.search(r"\.(libs|dist-info)/", name)} == expected


@needs_s3
def test_its_programs_need_no_path_of_the_builder_and_share_no_symbol(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    bundled = list(tmp_path.glob("stepkeep.libs/*"))
    files = [tmp_path / "stepkeep/stepkeep", *tmp_path.glob("stepkeep/**/*.so*"), *bundled]
    assert [file.name for file in files if sys.prefix.encode() in file.read_bytes()] == []
    assert "libstdc++" not in run("readelf", "--dynamic", *files)
    symbols = run("nm", "--dynamic", "--defined-only", *bundled)
    assert "bundled_curl_easy_init" in symbols
    assert re.findall(r"(?m)^[0-9a-f]+ [^A] (?!bundled_).*", symbols) == []


def test_the_command_ends_quietly_when_its_reader_has_gone(installed):
    code = """if True:
        import os, subprocess
        reader, writer = os.pipe()
        os.close(reader)
        print(subprocess.run(["stepkeep", "--help"], stdout=writer).returncode)
    """
    assert int(installed("python", "-c", code)) == -signal.SIGPIPE


def test_migrate_runs_under_the_python_that_has_the_wheel(installed, tmp_path):
    (tmp_path / "python3").symlink_to(shutil.which("false"))
    command = installed("python", "-c", "import shutil; print(shutil.which('stepkeep'))").strip()
    assert "--epoch" in installed(command, "migrate", "--help", PATH=str(tmp_path))


def test_the_sample_resumes_exactly_without_torch_and_the_command_reads_its_run(installed):
    def train(folder, steps):
        return installed("python", "train.py", "--dir", folder, "--steps", str(steps))

    stopped = train("resumed", 130)
    assert train("resumed", 0) == stopped
    assert train("resumed", 250) == train("unbroken", 250)
    listing = json.loads(installed("stepkeep", "ls", "--json", "resumed"))
    assert [info["step"] for info in listing] == [200, 250]


@needs_s3
def test_the_package_and_the_command_reach_s3_with_their_own_libraries(installed, no_s3_server):
    code = """if True:
        import ctypes, subprocess, stepkeep
        ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)  # As torch does.
        subprocess.run(["stepkeep", "ls", "s3://bucket/run"], stderr=1)
        checkpoints = stepkeep.Checkpointer("mirrored", mirror="s3://bucket/run")
        checkpoints.track(counts={"steps": 0})
        try:
            checkpoints.on_train_begin()
        except stepkeep.IoError as error:
            print(error)
        print(open("/proc/self/maps").read())
    """
    output = installed("python", "-c", code, **no_s3_server)
    assert output.count("curlCode: 7") == 2
    folders = re.findall(r"([^/]*)/lib(?:aws|curl)", output)
    assert set(folders) == {"stepkeep.libs"}


@needs_s3
def test_https_trusts_the_hosts_certificates_or_those_named(installed, no_s3_server, tmp_path):
    with Relay(behind=None) as server:
        server.rule = lambda exchange: exchange.refuse(403, "AccessDenied")
        certificate = str(server.use_tls(tmp_path))
        code = "import subprocess; subprocess.run(['stepkeep', 'ls', 's3://bucket/run'], stderr=1)"

        def answer(**variables):
            variables |= no_s3_server | {"AWS_ENDPOINT_URL": server.endpoint}
            return installed("python", "-c", code, **variables)

        # 60 is an unknown issuer. Without any certificates to go by, it would be 77.
        assert "curlCode: 60" in answer()
        assert "answered 403" in answer(SSL_CERT_FILE=certificate)
        assert "answered 403" in answer(AWS_CA_BUNDLE=certificate, SSL_CERT_FILE=os.devnull)


def test_a_build_without_its_packages_says_in_one_line_what_to_install(tmp_path):
    packages = ("dlpack", "CLI11", "Python3")
    absent = [f"cmake.define.CMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in packages]
    command = [*PIP, "wheel", "--no-deps", *OFFLINE, "--wheel-dir", tmp_path, SOURCE]
    command += [f"--config-settings={setting}" for setting in absent]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert (
        "run 'apt-get install libdlpack-dev libcli11-dev python3-dev', "
        "or 'conda install -c conda-forge dlpack cli11 python'\n"
    ) in result.stdout + result.stderr
