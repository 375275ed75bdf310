"""The cases with a known answer, scored by the tool that lies beside them."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("disguise", [[], ["--disguise", "1"]], ids=["plain", "disguised"])
def test_every_case_gets_its_known_verdict(shared, disguise):
    folders = [shared / "cases" / name for name in ("recorded", "gpu-stragglers")]
    command = ["--command", f"'{sys.executable}' -m rankwatch"]
    score = [sys.executable, shared / "tools" / "score.py", *folders, *command, *disguise]
    done = subprocess.run(score, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
