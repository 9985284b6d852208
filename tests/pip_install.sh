#!/usr/bin/env bash
# Installs packages with uv if that is on the path, since it takes a tenth of pip's time.
#
#   pip_install.sh PYTHON ARGS...
set -euo pipefail
python=$1
shift
# pip is the fallback also where only its own settings lead to an index.
if ! uv pip install --quiet --python "$python" "$@" 2>/dev/null; then
    "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip >/dev/null
    # Most of what is installed is never imported, so only the first start compiles anything.
    "$python" -m pip install --quiet --no-compile --upgrade-strategy eager "$@"
fi
