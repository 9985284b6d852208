#!/usr/bin/env bash
# Writes NAME.txt, with every version that NAME.in needs. A version that is there already stays if it can.
#
#   refresh.sh [--upgrade | --upgrade-package NAME | another flag of `uv pip compile`...]
set -euo pipefail
cd "$(dirname "$0")"

compile() {
    uv pip compile --quiet --no-annotate --custom-compile-command 'make pins' \
        "$1.in" --output-file "$1.txt" "${@:2}"
}

for server in kserve llama mlserver torchserve; do
    compile "$server" --python-version 3.11 --python-platform linux "$@"
done
# These share an environment with this package, on whichever Python runs the tests.
compile third_party ../../../pyproject.toml --extra http --universal --python-version 3.10 "$@"
