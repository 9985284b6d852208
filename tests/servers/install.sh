# Installs the versions that pins/ lists for the server whose script sources this. `make pins` refreshes them.
set -euo pipefail
servers=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
pins=$servers/pins/$(basename "$0" .sh).txt
server_python=${TRITON_PYTHON:-python3.11}

die() { echo "$(basename "$0"): $*" >&2; exit 1; }

# install_once DIR PROGRAM COMMAND: runs `COMMAND DIR`, unless DIR/PROGRAM came from the same pins and interpreter.
# The folder counts too, since environments hold their own path, and so does $also_pinned if the script sets it.
install_once() {
    local dir stamp
    mkdir -p "$1"
    dir=$(cd "$1" && pwd)
    stamp=$(echo "$dir $server_python${also_pinned:+ $also_pinned}" && grep -v '^ *#' "$pins")
    exec 9<"$dir"
    flock 9
    if [ "$(cat "$dir/.installed" 2>/dev/null)" != "$stamp" ] || [ ! -x "$dir/$2" ]; then
        rm -f "$dir/.installed"
        "$3" "$dir"
        echo "$stamp" >"$dir/.installed"
    fi
}

# Nothing is resolved, so a release that comes out later changes nothing.
python_packages() {
    "$server_python" -m venv --clear --without-pip "$1/venv"
    bash "$servers/../pip_install.sh" "$1/venv/bin/python" --no-deps --requirement "$pins"
}

conda_packages() {
    command -v micromamba >/dev/null || die "micromamba is not installed"
    mkdir -p "$1/conda-meta" # which makes the folder an environment
    touch "$1/conda-meta/history"
    micromamba install --yes --quiet --prefix "$1" --override-channels --channel conda-forge --file "$pins"
}
