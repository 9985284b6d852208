# What the scripts of the servers that come as Python packages share. They source it.
source "$(dirname "${BASH_SOURCE[0]}")/install.sh"
models=$servers/models

install_packages() { install_once "$1" venv/bin/python python_packages; }

main() {
    case ${1:-} in
        install | serve) [ $# -ge 2 ] || die "usage: $1 DIR ..." ;;
        *) die "usage: install DIR | serve DIR PORT..." ;;
    esac
    mkdir -p "$2"
    export OPENBLAS_NUM_THREADS=1
    "$1" "$(cd "$2" && pwd)" "${@:3}"
}
