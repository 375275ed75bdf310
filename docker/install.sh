#!/bin/sh
# Installs the source in the working folder into a new virtual environment, which gets no pip.
# Usage: docker/install.sh full|sidecar FOLDER
set -eu

target=${1:?full or sidecar}
venv=${2:?a folder}
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

python3 -m venv "$tools"
python3 -m venv --without-pip "$venv"

install() {
    "$tools/bin/pip" --python "$venv/bin/python" install --disable-pip-version-check \
        --constraint constraints.txt "$@"
}

case $target in
full)
    install '.[worker]'
    ;;
sidecar)
    # pip reads dependency groups only from 25.1, which is newer than many base images.
    python3 - >"$tools/requirements.txt" <<'PYTHON'
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["dependency-groups"]["sidecar"], sep="\n")
PYTHON
    install --requirement "$tools/requirements.txt"
    install --no-deps .
    ;;
*)
    echo "unknown target $target: give full or sidecar" >&2
    exit 2
    ;;
esac
