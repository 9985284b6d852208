#!/usr/bin/env bash
# Runs the real Seldon MLServer with the models of models/mlserver_echo.py. It writes to the current folder.
#
#   mlserver.sh install DIR
#   mlserver.sh serve DIR HTTP_PORT GRPC_PORT
#
#   REPLICA    the name that it gives in replies
#   EXEC_LOG   a file that records every execution
#   LOAD_GATE  a file; while it exists the models are loading, and MLServer refuses calls to them
#   WORKERS    how many processes run the models; with none, the server does
source "$(dirname "${BASH_SOURCE[0]}")/python_server.sh"

install() { install_packages "$1"; }

serve() {
    [ $# -eq 3 ] || die "usage: serve DIR HTTP_PORT GRPC_PORT"
    mkdir -p blocking async
    echo '{"name": "blocking", "implementation": "mlserver_echo.Blocking"}' >blocking/model-settings.json
    echo '{"name": "async", "implementation": "mlserver_echo.Async"}' >async/model-settings.json
    cat >settings.json <<JSON
{"host": "127.0.0.1", "http_port": $2, "grpc_port": $3, "metrics_endpoint": null,
 "parallel_workers": ${WORKERS:-0}, "debug": false}
JSON
    PYTHONPATH=$models exec "$1/venv/bin/mlserver" start .
}

main "$@"
