#!/usr/bin/env bash
# NVIDIA's load generator for Triton, which is a peer in the benchmarks. Needs libb64 (Debian: libb64-0d), and no GPU.
#
#   perf_analyzer.sh install DIR
#   perf_analyzer.sh run DIR [perf_analyzer flags...]
source "$(dirname "${BASH_SOURCE[0]}")/install.sh"

run() {
    LD_LIBRARY_PATH=$(echo "$1"/venv/lib/*/site-packages/nvidia/cuda_runtime/lib) exec "$1/venv/bin/perf_analyzer" "${@:2}"
}

case ${1:-} in
    install) install_once "$2" venv/bin/perf_analyzer python_packages && run "$2" --version ;;
    run) "$@" ;;
    *) die "usage: install DIR | run DIR [flags...]" ;;
esac
