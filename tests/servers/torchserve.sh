#!/usr/bin/env bash
# Runs the real TorchServe with the handler models/torchserve_echo.py as the model "echo". Needs Java 17.
# It writes to the current folder, whose path has to be short enough to hold a Unix socket.
#
#   torchserve.sh install DIR
#   torchserve.sh serve DIR HTTP GRPC MANAGEMENT GRPC_MANAGEMENT METRICS [key=value for config.properties...]
#
#   REPLICA     the name that it gives in replies
#   EXEC_LOG    a file that records every execution
#   LOAD_GATE   a file; while it exists the worker is loading, and requests wait in the queue
#   MODEL_YAML  more lines of model configuration
#   TOKEN_AUTH  if set, TorchServe checks tokens, as it does by default
#   NO_MODEL_API  if set, it refuses to register and unregister models, as it does by default
source "$(dirname "${BASH_SOURCE[0]}")/python_server.sh"

install() {
    command -v java >/dev/null || die "java is not installed"
    install_packages "$1"
}

serve() {
    [ $# -ge 6 ] || die "usage: serve DIR HTTP GRPC MANAGEMENT GRPC_MANAGEMENT METRICS [key=value...]"
    local python=$1/venv/bin/python model=$PWD/store/echo site auth=(--disable-token-auth)
    site=$(echo "$1"/venv/lib/python*/site-packages)
    rm -rf store tmp key_file.json
    mkdir -p "$model/MAR-INF" tmp

    # An unpacked model archive: a manifest, a handler and its configuration.
    cp "$models/torchserve_echo.py" "$models/exec_log.py" "$model"
    cp "$models/torch_placeholder.py" "$model/torch.py"
    printf 'minWorkers: 1\nmaxWorkers: 1\n%s\n' "${MODEL_YAML:-}" >"$model/model.yaml"
    cat >"$model/MAR-INF/MANIFEST.json" <<JSON
{"runtime": "python", "model": {"modelName": "echo", "modelVersion": "1.0",
 "handler": "torchserve_echo.py", "configFile": "model.yaml"}}
JSON
    printf '%s\n' \
        "inference_address=http://127.0.0.1:$2" \
        grpc_inference_address=127.0.0.1 "grpc_inference_port=$3" \
        "management_address=http://127.0.0.1:$4" \
        grpc_management_address=127.0.0.1 "grpc_management_port=$5" \
        "metrics_address=http://127.0.0.1:$6" \
        number_of_gpu=0 disable_system_metrics=true \
        "${@:7}" >config.properties
    [ -z "${TOKEN_AUTH:-}" ] || auth=()
    [ -n "${NO_MODEL_API:-}" ] || auth+=(--enable-model-api)

    # The `torchserve` command allows one server for each temporary folder, so the JVM is started directly.
    PYTHONPATH=$model exec java -Xmx256m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC \
        "-Dmodel_server_home=$site" "-Djava.io.tmpdir=$PWD/tmp" \
        -cp "$site/ts/frontend/*" org.pytorch.serve.ModelServer \
        --python "$python" -f config.properties -s "$PWD/store" -ncs "${auth[@]}" -m echo=echo
}

main "$@"
