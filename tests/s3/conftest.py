import re

import pytest
from relay import Relay
from runs import Mirror
from seaweed import Seaweed, isolate


@pytest.fixture(scope="session", autouse=True)
def server(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    isolate(server.endpoint)
    with server:
        yield server


@pytest.fixture
def relay(server, monkeypatch):
    with Relay(server.port) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
        yield relay


@pytest.fixture
def mirror(server, request, tmp_path):
    """A prefix of this test's own."""
    return Mirror(server, re.sub(r"\W", "_", request.node.name), tmp_path)
