#!/usr/bin/env bash
# Runs the real llama.cpp server, which speaks OpenAI's protocol, with a 135M chat model named "chat".
#
#   llama.sh install DIR
#   llama.sh serve DIR PORT [llama-server flags...]
#
# It needs micromamba, and downloads the model from Hugging Face (270 MB). /health says 503 until the model has loaded.
source "$(dirname "${BASH_SOURCE[0]}")/python_server.sh"
package='llama.cpp=9222=cpu*' model=HuggingFaceTB/SmolLM2-135M-Instruct
also_pinned="$package $model"

server_and_model() {
    command -v micromamba >/dev/null || die "micromamba is not installed"
    micromamba create --yes --quiet --prefix "$1/conda" --override-channels --channel conda-forge "$package"
    python_packages "$1"
    "$1/venv/bin/python" "$models/to_gguf.py" "$model" "$1/chat.gguf"
}

install() { install_once "$1" conda/bin/llama-server server_and_model; }

serve() {
    [ $# -ge 2 ] || die "usage: serve DIR PORT [flags...]"
    # One thread, and FP32 throughout: greedy output then does not depend on batching or on the cache.
    exec "$1/conda/bin/llama-server" --model "$1/chat.gguf" --alias chat --host 127.0.0.1 --port "$2" \
        --offline --no-ui --metrics --no-warmup --threads 1 --ctx-size 2048 -fa off -ctk f32 -ctv f32 "${@:3}"
}

main "$@"
