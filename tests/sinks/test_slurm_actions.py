"""What reaches Slurm's commands. tests/heavy/test_slurm_repair.py uses the real ones."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from rankwatch.errors import ServiceError
from rankwatch.security import RefusedError
from rankwatch.settings import Settings
from rankwatch.sinks.actions import slurm, slurm_client


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """The only command on the PATH. It writes its arguments to the returned file."""
    script = tmp_path / "scontrol"
    script.write_text(
        '#!/bin/sh\nprintf "%s\\n" "$@" >"$0.args"\necho "$SAYS" >&2\n[ -z "$SAYS" ]\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path / "scontrol.args"


def test_only_the_named_kinds_are_built():
    assert slurm.actuators(Settings()) == []
    (drain,) = slurm.actuators(Settings(act="cordon,drain"))
    assert (drain.kind, drain.scope) == ("drain", "node")


@pytest.mark.parametrize("name", ["n[1-9]", "a,b", "1,2", "ALL", "all", "-x", "a b", "1\n", ""])
def test_a_name_cannot_pose_as_a_list_or_an_option(scontrol, name):
    for call in (slurm_client.drain(name, "why"), slurm_client.requeue(name)):
        with pytest.raises(RefusedError, match="not the name of one"):
            asyncio.run(call)
    assert not scontrol.exists()


def test_a_reason_is_one_plain_argument(scontrol):
    asyncio.run(slurm_client.drain("n1", 'job "$(x)"\nState=DOWN'))
    words = ["update", "NodeName=n1", "State=DRAIN", "Reason=job ___x___State_DOWN"]
    assert scontrol.read_text().splitlines() == words


@pytest.mark.parametrize(
    ("says", "is_final"), [("Invalid user id", True), ("Unable to contact slurm controller", False)]
)
def test_only_a_passing_failure_is_worth_another_try(scontrol, monkeypatch, says, is_final):
    monkeypatch.setenv("SAYS", says)
    with pytest.raises(ServiceError, match=says) as caught:
        asyncio.run(slurm_client.drain("n1", "why"))
    assert isinstance(caught.value, RefusedError) == is_final


def test_the_reason_of_a_drain_holds_the_id_that_undoes_it(scontrol, monkeypatch):
    nodes = {"n1": slurm_client.Node("n1", "n1", "idle", "")}
    monkeypatch.setattr(slurm_client, "nodes", AsyncMock(return_value=nodes))
    action = SimpleNamespace(id="5f0c11aa72d3", target="n1")
    asyncio.run(slurm.Drain().act(action, SimpleNamespace(kind="hang", job="a-1", hardware=[])))
    assert "Reason=rankwatch 5f0c11aa72d3: hang in job a-1\n" in scontrol.read_text()
