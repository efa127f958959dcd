"""Servers, connections and trainers that fail in the middle of an upload."""

import json

import pytest
from runs import THREE_PARTS, command
from seaweed import wait_until

import stepkeep


def test_with_the_server_stopped_in_mid_upload_saves_go_on_and_it_catches_up(mirror, relay, server):
    in_mid_upload = relay.hold("PUT", "partNumber=2")
    with mirror.run(THREE_PARTS) as run:
        run.resume()
        run.train(1)
        assert in_mid_upload.wait(60)
        server.stop()
        try:
            relay.released.set()
            run.train(2)
            wait_until(lambda: run.has_heard("upload_failed"))
            assert [info.step for info in run.list()] == [1, 2]
            assert mirror.address in run.heard("upload_failed")[0].message
        finally:
            server.start()
        run.train(3)
    assert sorted(event.step for event in run.heard("uploaded")) == [1, 2, 3]
    assert not server.unfinished(mirror.prefix)
    assert mirror.resumed_step(THREE_PARTS) == 3


def test_a_killed_upload_is_never_listed_and_the_next_run_clears_it(mirror, relay, server):
    in_mid_upload = relay.hold("PUT", "partNumber=2")
    with mirror.process(THREE_PARTS) as process:
        try:
            assert in_mid_upload.wait(60)
        finally:
            process.kill()
    assert server.unfinished(mirror.prefix)
    assert json.loads(command("ls", "--json", mirror.address).stdout) == []

    with mirror.run() as run:
        assert run.resume() == 0
        run.train(1, 2)
    assert not server.unfinished(mirror.prefix)
    assert mirror.folders() == set(mirror.committed())
    assert mirror.resumed_step() == 2


def test_on_a_hung_server_training_ends_in_an_error_whose_advice_works(mirror, relay):
    hung = relay.hold("PUT", "model.safetensors")
    run = mirror.run(timeout_seconds=1)
    run.resume()
    run.train(1)
    assert hung.wait(60)
    with pytest.raises(stepkeep.Error, match="does not end there") as raised:
        run.on_train_end()
    assert not mirror.committed()
    # The request was cancelled. Had it timed out, it would have been tried again.
    assert sum("model.safetensors" in line for line in relay.seen) == 1

    advice = str(raised.value).split("`")[1].split()
    assert advice[0] == "stepkeep" and command(*advice[1:]).returncode == 0
    assert mirror.resumed_step() == 1


@pytest.mark.parametrize("name", [".stepkeep-upload", "model.safetensors", "XXH128SUMS"])
def test_a_write_whose_answer_is_lost_is_not_taken_for_another_runs(mirror, relay, name):
    lost = relay.once("PUT", name, lambda exchange: exchange.ask_server())
    mirror.fill(1)
    assert lost.is_set() and mirror.committed() == ["step-00000001"]


def test_an_upload_in_parts_whose_last_answer_is_lost_still_arrives(mirror, relay):
    lost = relay.once("POST", "safetensors?uploadId=", lambda exchange: exchange.ask_server())
    with mirror.run(THREE_PARTS) as run:
        run.resume()
        run.train(1)
    assert lost.is_set() and mirror.resumed_step(THREE_PARTS) == 1


@pytest.mark.parametrize("refusal", [(409, "ConditionalRequestConflict"), (503, "SlowDown")])
def test_a_passing_refusal_is_tried_again(mirror, relay, refusal):
    refused = relay.once("PUT", "XXH128SUMS", lambda exchange: exchange.refuse(*refusal))
    mirror.fill(1)
    assert refused.is_set() and mirror.committed() == ["step-00000001"]


@pytest.mark.parametrize(("setting", "tries"), [("", 3), ("1", 1), ("4", 4)])
def test_a_request_is_tried_as_often_as_is_set_and_no_more(
    mirror, relay, monkeypatch, setting, tries
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", setting)
    relay.rule = lambda exchange: exchange.refuse(503, "SlowDown")
    assert "503" in command("ls", mirror.address).stderr
    assert len(relay.seen) == tries


def test_a_refusal_for_a_wrong_clock_is_tried_again_with_the_servers_time(mirror, relay):
    dates = []

    def rule(exchange):
        dates.append(exchange.headers["X-Amz-Date"])
        error = b"<Error><Code>RequestTimeTooSkewed</Code></Error>"
        exchange.answer(403, error, [("Date", "Sat, 01 Jan 2022 12:00:00 GMT")])

    relay.rule = rule
    command("ls", mirror.address)
    assert not dates[0].startswith("2022") and dates[1].startswith("20220101")


def test_a_download_that_breaks_off_is_tried_again(mirror, relay):
    def send_half(exchange):
        status, body, _ = exchange.ask_server()
        head = f"HTTP/1.1 {status} \r\nContent-Length: {len(body)}\r\n\r\n"
        exchange.wfile.write(head.encode() + body[: len(body) // 2])

    mirror.fill(1)
    broken = relay.once("GET", "model.safetensors", send_half)
    assert mirror.resumed_step() == 1 and broken.is_set()


@pytest.mark.parametrize("order", ["exit", "fork"])
def test_a_process_or_its_child_exits_in_mid_upload_with_its_own_status(mirror, relay, order):
    in_mid_upload = relay.hold("PUT", "model.safetensors")
    with mirror.process() as process:
        try:
            assert in_mid_upload.wait(60)
            process.communicate(order, timeout=60)
        finally:
            process.kill()
    assert process.returncode == 7


@pytest.mark.parametrize(("code", "count"), [("SlowDown", 9), ("UnknownToTheClient", 3)])
def test_the_final_upload_outwaits_more_refusals_than_the_client_retries(
    mirror, relay, code, count
):
    refusals = iter(range(count))

    def slow_down(exchange):
        is_busy = exchange.command == "PUT" and next(refusals, None) is not None
        exchange.refuse(503, code) if is_busy else exchange.forward()

    with mirror.run() as run:
        run.resume()
        relay.rule = slow_down
        run.train(1)
    assert "trying again" in run.heard("upload_failed")[0].message
    assert mirror.resumed_step() == 1
