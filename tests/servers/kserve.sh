#!/usr/bin/env bash
# Runs the real KServe model server with the models of models/kserve_echo.py.
#
#   kserve.sh install DIR
#   kserve.sh serve DIR HTTP_PORT GRPC_PORT [KServe flags...]
#
#   REPLICA     the name that it gives in replies
#   EXEC_LOG    a file that records every execution
#   LOAD_GATE   a file; while it exists the models are loading, and KServe does not listen
#   MODELS      another file of models/ to serve, without .py
#   COLD_MODEL  if set, there is also a model "cold" that is not ready
source "$(dirname "${BASH_SOURCE[0]}")/python_server.sh"

install() { install_packages "$1"; }

serve() {
    [ $# -ge 3 ] || die "usage: serve DIR HTTP_PORT GRPC_PORT [flags...]"
    exec "$1/venv/bin/python" "$models/${MODELS:-kserve_echo}.py" --http_port "$2" --grpc_port "$3" "${@:4}"
}

main "$@"
