# Sourced by the other scripts, which set $root to the checkout. Writes nothing to stdout.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/rankwatch
venv=$root/.venv
uv_version=0.13.15
uv_home=$cache/uv-$uv_version

has() {
    command -v "$1" >/dev/null 2>&1
}

fail() {
    echo "error: $1" >&2
    exit 2
}

# Releases before 0.9 may not know the settings under [tool.uv].
uv_is_usable() {
    case $("$1" --version 2>/dev/null) in
    "uv 0."[0-8].*) return 1 ;;
    "uv "*) return 0 ;;
    *) return 1 ;;
    esac
}

uv_by_pip() {
    python3 -m pip install --target "$1" "uv==$uv_version"
}

uv_by_venv() {
    python3 -m venv "$1" && "$1/bin/python" -m pip install "uv==$uv_version"
}

uv_by_conda() {
    for tool in micromamba mamba conda; do
        if has "$tool"; then
            "$tool" create -y -p "$1" --override-channels -c conda-forge uv
            return
        fi
    done
    return 1
}

uv_by_apt() {
    has apt-get || return 1
    as_root=
    [ "$(id -u)" = 0 ] || as_root="sudo -n"
    $as_root apt-get update &&
        $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y python3-venv &&
        uv_by_venv "$1"
}

# uv is one file, so moving it into place is safe when two scripts start at once.
install_uv() {
    echo "Fetching uv into $uv_home" >&2
    mkdir -p "$uv_home"
    for method in uv_by_venv uv_by_pip uv_by_conda uv_by_apt; do
        work=$(mktemp -d "$uv_home/work.XXXXXX")
        if "$method" "$work/env" </dev/null >>"$cache/uv.log" 2>&1 &&
            uv_is_usable "$work/env/bin/uv"; then
            mv "$work/env/bin/uv" "$uv_home/uv"
        fi
        rm -rf "$work"
        if uv_is_usable "$uv_home/uv"; then return; fi
    done
    fail "uv is missing and could not be fetched (see $cache/uv.log): install uv and try again"
}

# Sets $uv.
find_uv() {
    uv=uv
    if ! uv_is_usable uv; then
        uv=$uv_home/uv
        uv_is_usable "$uv" || install_uv
    fi
}

# Brings $venv up to date with the checkout and its pins, and sets $uv.
# Arguments go to `uv pip install`.
sync_venv() {
    find_uv
    if [ ! -x "$venv/bin/python" ]; then
        echo "Installing rankwatch into $venv" >&2
        # constraints.txt has pins for these versions.
        "$uv" venv --quiet --allow-existing --python '>=3.10,<3.15' "$venv" </dev/null >&2 ||
            fail "uv could not create $venv; its reason is above"
    fi
    # Given as an argument, the checkout would be rebuilt every time, even if nothing changed.
    echo '-e .[worker]' | "$uv" --directory "$root" pip install --quiet --python "$venv" \
        --requirements - --constraints constraints.txt "$@" >&2 ||
        fail "uv could not install rankwatch into $venv; its reason is above"
}
