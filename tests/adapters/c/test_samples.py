"""The C and Rust samples learn. tests/rehearse shows that they resume exactly."""

import json
import os
import re

from support.trainer import finish


def test_it_learns(tmp_path):
    output = finish([os.environ["PROGRAM"], "3000", json.dumps({"dir": str(tmp_path)})]).stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 100
