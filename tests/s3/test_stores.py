"""The documented habits of other stores, which the relay acts out in front of SeaweedFS."""

import base64
import hashlib
import re
import threading
import urllib.parse
import zlib
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest
from relay import Relay
from runs import PROGRAMS, Mirror, command
from seaweed import BUCKET, wait_until

import stepkeep

TWO_PARTS = 4_300_000  # Elements of four bytes.
COMPLETION = "safetensors?uploadId="  # Not that of the start's trial.


def is_completion(exchange):
    return exchange.command == "POST" and COMPLETION in exchange.path


def count(relay, method, text):
    return sum(line.startswith(method) and text in line for line in relay.seen)


@pytest.mark.parametrize(
    "refusal", [(400, "InvalidArgument"), (405, "MethodNotAllowed"), (501, "NotImplemented")]
)
def test_without_the_batch_delete_objects_go_one_at_a_time(mirror, relay, refusal):
    def rule(exchange):
        if "?delete" in exchange.path:
            exchange.refuse(*refusal)
        elif exchange.command == "DELETE":  # As if another job had been quicker.
            exchange.ask_server()
            exchange.refuse(404, "NoSuchKey")
        else:
            exchange.forward()

    relay.rule = rule
    mirror.fill(1)
    run = mirror.fill(2, keep_last=1)
    assert not run.heard("warning")
    assert mirror.folders() == {"step-00000002"}
    assert count(relay, "POST", "?delete") <= 2  # Once by each job.


def test_a_store_that_refuses_every_delete_is_reported(mirror, relay):
    def rule(exchange):
        is_delete = "?delete" in exchange.path or exchange.command == "DELETE"
        exchange.refuse(403, "AccessDenied") if is_delete else exchange.forward()

    relay.rule = rule
    mirror.fill(1)
    assert "AccessDenied" in mirror.fill(2, keep_last=1).heard("warning")[0].message
    assert len(mirror.committed()) == 2


def test_each_upload_has_an_md5_and_no_checksum_that_stores_refuse(mirror, relay):
    uploads = []

    def rule(exchange):
        if exchange.command == "PUT":
            digest = base64.b64encode(hashlib.md5(exchange.body).digest()).decode()
            is_plain = "checksum" not in " ".join(exchange.headers).lower()
            uploads.append(is_plain and exchange.headers["Content-MD5"] == digest)
        exchange.forward()

    relay.rule = rule
    mirror.fill(1, size=TWO_PARTS)
    assert all(uploads) and count(relay, "PUT", "partNumber=2") == 1


@pytest.mark.parametrize(
    ("target", "size"), [("model.safetensors", 9), ("partNumber=2", TWO_PARTS)]
)
def test_an_upload_that_is_garbled_on_its_way_is_sent_again(mirror, relay, target, size):
    def garble(exchange):
        exchange.body = exchange.body[:-1] + bytes([exchange.body[-1] ^ 1])
        exchange.forward()

    garbled = relay.once("PUT", target, garble)
    mirror.fill(1, size=size)
    assert garbled.is_set() and mirror.resumed_step(size) == 1


def act_as_a_directory_bucket(exchange):
    query = urllib.parse.parse_qs(urllib.parse.urlsplit(exchange.path).query)
    crc32 = base64.b64encode(zlib.crc32(exchange.body).to_bytes(4, "big")).decode()
    if not query.get("prefix", ["/"])[0].endswith("/"):
        exchange.refuse(400, "InvalidRequest", "The prefix does not end in a delimiter.")
    elif exchange.command == "PUT" and "Content-MD5" in exchange.headers:
        exchange.refuse(501, "NotImplemented", "This bucket does not support Content Md5 header.")
    elif exchange.command == "PUT" and exchange.headers["x-amz-checksum-crc32"] != crc32:
        exchange.refuse(400, "BadDigest")
    elif "list-type" in query:
        status, body, headers = exchange.ask_server()
        objects = re.findall(b"<Contents>.*?</Contents>", body)
        exchange.answer(
            status, re.sub(b"<Contents>.*?</Contents>", lambda _: objects.pop(), body), headers
        )
    else:
        exchange.forward()


def test_a_directory_bucket_is_recognised_by_its_refusals(relay):
    relay.rule = act_as_a_directory_bucket
    tests = "--gtest_filter=*APartialPrefix*:*TheTrial*"
    result = command("--gtest_brief=1", tests, program=PROGRAMS / "bucket_tests")
    assert result.returncode == 0, result.stdout


def test_a_directory_bucket_is_recognised_by_its_name(mirror, relay):
    name, sent = "runs--use1-az4--x-s3", []
    session = b"""<CreateSessionResult><Credentials><SessionToken>t</SessionToken>
        <SecretAccessKey>s</SecretAccessKey><AccessKeyId>a</AccessKeyId>
        <Expiration>2200-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"""

    def rule(exchange):
        if "?session" in exchange.path:
            exchange.answer(200, session)
            return
        sent.append(f"{exchange.headers}{exchange.body[:500]}".lower())
        exchange.path = exchange.path.replace(name, BUCKET)
        del exchange.headers["Authorization"]  # SeaweedFS knows no sessions.
        act_as_a_directory_bucket(exchange)

    relay.rule = rule
    mirror.address = mirror.address.replace(BUCKET, name, 1)
    mirror.fill(1, size=TWO_PARTS)
    assert not mirror.fill(2, size=TWO_PARTS, keep_last=1).heard("warning")
    assert mirror.folders() == {"step-00000002"} and mirror.resumed_step(TWO_PARTS) == 2
    assert all("x-amz-s3session-token" in each and "content-md5" not in each for each in sent)
    for text in ("x-amz-checksum-algorithm: crc32", "<checksumcrc32>"):
        assert any(text in each for each in sent)


def test_a_silent_completion_does_not_hold_up_the_end(mirror, relay):
    silent = relay.hold("POST", COMPLETION)
    run = mirror.run(TWO_PARTS, timeout_seconds=0.5)
    run.resume()
    run.train(1)
    assert silent.wait(60)
    with pytest.raises(stepkeep.IoError, match="does not end there"):
        run.on_train_end()
    assert run.heard("upload_failed") and not mirror.committed()


def test_a_completion_may_send_white_space_and_then_an_error(mirror, relay):
    errors = [b"<Error><Code>InternalError</Code><Message>Try again</Message></Error>"]

    def rule(exchange):
        if is_completion(exchange):
            exchange.answer(
                200, b" \n" * 50 + (errors.pop() if errors else exchange.ask_server()[1])
            )
        else:
            exchange.forward()

    relay.rule = rule
    mirror.fill(1, size=TWO_PARTS)
    assert not errors and mirror.resumed_step(TWO_PARTS) == 1


def train_through_conflicts(mirror, **settings):
    with mirror.run(**settings) as run:
        run.resume()
        run.train(1)
    failures = [event.message for event in run.heard("upload_failed")]
    assert "409 ConditionalRequestConflict" in failures[0]
    assert all(text.endswith("; trying again") and "Begin" not in text for text in failures)
    assert mirror.folders() == set(mirror.committed()) and len(mirror.committed()) == 1


def test_conflicts_that_outlast_the_clients_retries_are_outwaited(mirror, relay):
    def rule(exchange):
        is_commit = exchange.command == "PUT" and "XXH128SUMS" in exchange.path
        if is_commit and count(relay, "PUT", "XXH128SUMS") <= 5:
            exchange.refuse(409, "ConditionalRequestConflict")
        else:
            exchange.forward()

    relay.rule = rule
    train_through_conflicts(mirror)
    assert mirror.resumed_step() == 1


def test_after_a_conflict_at_its_completion_an_upload_begins_again(mirror, relay, server):
    statuses, spoilt = [200, 409], {}

    def rule(exchange):
        if is_completion(exchange) and statuses and exchange.path not in spoilt:
            spoilt[exchange.path] = statuses.pop()
        if is_completion(exchange) and exchange.path in spoilt:
            exchange.refuse(spoilt[exchange.path], "ConditionalRequestConflict", "Begin again")
        else:
            exchange.forward()

    relay.rule = rule
    train_through_conflicts(mirror, size=TWO_PARTS)
    assert len(spoilt) == 2 and not server.unfinished(mirror.prefix)
    assert mirror.resumed_step(TWO_PARTS) == 1


@pytest.fixture
def config(relay, monkeypatch, tmp_path):
    """The AWS config file of new processes, for a store that takes only virtual hosts."""

    def rule(exchange):
        if not exchange.headers["Host"].startswith(f"{BUCKET}."):
            exchange.refuse(400, "PathStyleRequestNotAllowed")
            return
        exchange.path = f"/{BUCKET}{exchange.path}"
        del exchange.headers["Host"], exchange.headers["Authorization"]  # Signed for the old path.
        exchange.forward()

    relay.rule = rule
    # The relay is also the proxy, so that no name is looked up.
    monkeypatch.setenv("http_proxy", relay.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://store.localhost:{relay.server_port}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.mark.parametrize("nesting", ["", "s3 =\n  "], ids=["plain", "nested"])
def test_a_store_that_needs_virtual_hosts_works_as_the_error_advises(mirror, config, nesting):
    advice = "addressing_style = virtual"
    assert advice in command("ls", mirror.address).stderr
    config.write_text(f"[default]\n{nesting}{advice}\n")
    with mirror.process() as process:
        try:
            wait_until(lambda: mirror.committed() or process.poll() is not None)
        finally:
            process.kill()
    assert mirror.committed() and command("verify", mirror.address).returncode == 0


def test_an_unknown_addressing_style_is_refused(mirror, config):
    config.write_text("[default]\naddressing_style = virtaul\n")
    assert "auto, virtual or path" in command("ls", mirror.address).stderr


def test_a_versioned_bucket_hides_what_is_pruned_and_frees_nothing(mirror, relay, server):
    def ask(method, body=None, **query):
        return server.request(method, body=body, query=query, path="/versioned")

    ask("PUT")
    enabled = b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
    ask("PUT", enabled, versioning="")
    mirror.address = "s3://versioned/run"
    mirror.fill(1, keep_last=1)
    assert not mirror.fill(2, keep_last=1).heard("warning")
    assert mirror.resumed_step() == 2
    assert "step-00000001" not in command("ls", mirror.address).stdout
    versions = ElementTree.fromstring(ask("GET", versions="")).findall("{*}Version/{*}Key")
    assert "run/step-00000001/model.safetensors" in [key.text for key in versions]


@pytest.fixture(scope="module", autouse=True)
def long_silence(server, tmp_path_factory):
    """A completion that is answered only once a later write has been given up for its silence.

    That takes almost half a minute, so it goes on in other processes while the tests above run.
    """
    large, small = (Mirror(server, name, tmp_path_factory.mktemp(name)) for name in ("big", "tiny"))
    completing, writing, given_up = (threading.Event() for _ in range(3))

    def rule(exchange):
        if is_completion(exchange):
            completing.set()
            given_up.wait(120)
        elif exchange.command == "PUT" and f"/{small.prefix}/step-" in exchange.path:
            if not writing.is_set():
                writing.set()
                relay.released.wait()
                return
            given_up.set()
        exchange.forward()

    with Relay(server.port) as relay, ExitStack() as stack:
        relay.rule = rule
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
            for mirror, size, has_begun in [(large, TWO_PARTS, completing), (small, 1, writing)]:
                stack.callback(stack.enter_context(mirror.process(size)).kill)
                assert has_begun.wait(60)
        yield large, relay, given_up


def test_a_completion_may_be_silent_for_longer_than_other_requests(long_silence):
    mirror, relay, given_up = long_silence
    assert given_up.wait(120)
    wait_until(mirror.committed)
    assert count(relay, "POST", COMPLETION) == 1
