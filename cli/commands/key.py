"""`rankwatch key`: the Secret with which a namespace's sidecars sign what they publish."""

import json

import click

from rankwatch.cli import config
from rankwatch.cli.kubernetes.injection import SIGNING_SECRET
from rankwatch.errors import SettingsError
from rankwatch.signing import Key


@click.command("key")
@click.argument("namespace")
@click.option("--plain", is_flag=True, help="Print only the key, for RANKWATCH_SIGNING_KEY.")
def command(namespace: str, plain: bool) -> None:
    """Print the Secret that lets NAMESPACE publish its own jobs, for `kubectl apply -f -`.

    Needs RANKWATCH_SIGNING_SECRET, so run it in a worker's pod.
    """
    secret = config.load().signing_secret
    if not secret:
        raise SettingsError("there is no secret to derive a key from: set RANKWATCH_SIGNING_SECRET")
    key = Key.derive(secret, namespace).text()
    manifest = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": SIGNING_SECRET, "namespace": namespace},
        "stringData": {"key": key},
    }
    click.echo(key if plain else json.dumps(manifest, indent=2))
