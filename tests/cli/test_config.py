import re
from pathlib import Path

import pytest

from rankwatch.cli.config import resolve
from rankwatch.errors import SettingsError
from rankwatch.rules import Rules
from rankwatch.settings import Settings


@pytest.fixture
def toml(tmp_path):
    def write(content, encoding="utf-8"):
        path = tmp_path / "rankwatch.toml"
        path.write_text(content, encoding)
        return str(path)

    return write


def test_flags_outrank_variables_which_outrank_the_file(toml):
    path = toml('job = "file"\nnode = "file"\nprefix = "file"')
    environ = {"RANKWATCH_JOB": "variable", "RANKWATCH_NODE": "variable", "RANKWATCH_PREFIX": ""}
    settings = resolve({"job": "flag", "node": None}, environ, path)
    assert (settings.job, settings.node, settings.prefix) == ("flag", "variable", "file")


def test_variables_become_numbers():
    settings = resolve({}, {"RANKWATCH_STALL_MIN_S": "2.5", "RANKWATCH_PARTITIONS": "3"}, None)
    assert (settings.stall_min_s, settings.partitions) == (2.5, 3)


def test_the_service_links_of_kubernetes_are_not_settings():
    names = ["SERVICE_HOST", "REDIS_PORT", "REDIS_PORT_6379_TCP_ADDR", "API_SERVICE_PORT_HTTP"]
    assert resolve({}, {f"RANKWATCH_{name}": "x" for name in names}, None) == Settings()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("RANKWATCH_KAFAK", "x", "RANKWATCH_KAFAK: did you mean kafka"),
        ("RANKWATCH_PARTITIONS", "0", "RANKWATCH_PARTITIONS: .*>= 1"),
        ("RANKWATCH_POLL_S", "soon", "RANKWATCH_POLL_S: "),
        ("RANKWATCH_POLL_S", "nan", "RANKWATCH_POLL_S: "),
        ("RANKWATCH_PREFIX", "a b", "RANKWATCH_PREFIX: "),
        ("RANKWATCH_STALL_MIN_S", "9999", "stall_min_s is above stall_max_s"),
    ],
)
def test_a_bad_variable_is_named(name, value, message):
    with pytest.raises(SettingsError, match=message):
        resolve({}, {name: value}, None)


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("reddis = 1", "utf-8", r"reddis in .*rankwatch\.toml: did you mean redis"),
        ("\njob = ", "utf-8", "not valid TOML"),
        ('job = "a"', "utf-16", "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(toml, content, encoding, message):
    with pytest.raises(SettingsError, match=message):
        resolve({}, {}, toml(content, encoding))


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="cannot read the settings file"):
        resolve({}, {}, str(tmp_path / "absent.toml"))


def test_a_file_saved_on_windows_is_read(toml):
    assert resolve({}, {}, toml('job = "a"\r\n', "utf-8-sig")).job == "a"


def test_secrets_stay_out_of_errors_and_reprs():
    with pytest.raises(SettingsError) as error:
        resolve({}, {"RANKWATCH_SLACK_WEBHOK": "secret"}, None)
    assert "secret" not in f"{error.value} {Settings(slack_webhook='secret')!r}"


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    documented = set(re.findall(r"^\| `(\w+)`", page, re.MULTILINE))
    assert documented == set(Settings.__struct_fields__) - set(Rules.__struct_fields__)
