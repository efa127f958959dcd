import os
import socket

import pytest


@pytest.fixture
def no_s3_server():
    """The AWS variables for a port on loopback that refuses connections: curl's error 7."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
