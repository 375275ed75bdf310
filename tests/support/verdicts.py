"""What `rankwatch analyze` makes of a file or a folder."""

import orjson
from click.testing import CliRunner

from rankwatch.cli.commands.analyze import command


def analyze(path, *flags):
    """The only job under `path`."""
    result = CliRunner().invoke(command, [str(path), "--json", *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (job,) = orjson.loads(result.stdout)["jobs"]
    return job


def verdicts(path, *flags):
    return [(each["kind"], each["culprits"]) for each in analyze(path, *flags)["incidents"]]
