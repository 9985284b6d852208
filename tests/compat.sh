#!/usr/bin/env bash
# Runs tests at one end of the supported range.
#
#   compat.sh oldest MARKERS   the lowest Python and dependencies that pyproject.toml declares
#   compat.sh newest MARKERS   Python 3.13, and the latest dependencies
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1:-} in
    oldest) version=$(sed -n 's/^requires-python = ">=\(.*\)"$/\1/p' pyproject.toml) ;;
    newest) version=3.13 ;;
    *) echo "usage: compat.sh oldest|newest MARKERS" >&2 && exit 2 ;;
esac
venv=.venv-$version

find_python() {
    local candidate
    for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
        if "$candidate" -c '' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    if ! command -v micromamba >/dev/null; then
        echo "compat.sh: install Python $version, or micromamba to have it installed" >&2
        return 1
    fi
    micromamba create --quiet --yes --prefix "$PWD/$venv-python" --channel conda-forge "python=$version" >&2
    echo "$PWD/$venv-python/bin/python"
}

if [ ! -x "$venv/bin/python" ]; then
    python=$(find_python)
    "$python" -m venv "$venv"
fi
install=(bash tests/pip_install.sh "$venv/bin/python")
if [ "$1" = oldest ]; then
    "${install[@]}" packaging tomli
    "$venv/bin/python" -m tests.floors constraints >"$venv/floors.txt"
    "${install[@]}" --editable '.[test]' --constraint "$venv/floors.txt"
    "$venv/bin/python" -m tests.floors check
else
    "${install[@]}" --editable '.[test]' --upgrade
fi
"$venv/bin/python" -m pip list 2>/dev/null | grep -E '^(tritonclient|grpcio|protobuf|numpy) '
"$venv/bin/pytest" -q -m "$2"
