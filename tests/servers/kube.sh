#!/usr/bin/env bash
# A real Kubernetes API server (and its etcd) on loopback, for tests.
#
#   kube.sh install DIR
#   kube.sh serve DIR STATE_DIR API_PORT ETCD_PORT ETCD_PEER_PORT [kube-apiserver flags...]
#
# serve listens on 127.0.0.1, runs in the foreground until SIGTERM or SIGINT, and writes
#   STATE_DIR/ca.crt       verifies the API server
#   STATE_DIR/token        bearer token of a cluster administrator
#   STATE_DIR/kubeconfig   appears last, once the server is ready; removed on exit
# Serving again with the same STATE_DIR keeps the objects, the CA and the tokens.
#
# No controllers or kubelets run, so tests write EndpointSlices themselves.
source "$(dirname "${BASH_SOURCE[0]}")/install.sh"

# Python 3.13 and later verify certificates strictly, hence the explicit key usages.
make_secrets() (
    cd "$1"
    [[ -s tokens.csv ]] && return
    umask 077
    local new=(openssl req -x509 -config /dev/null -nodes -days 365
        -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -addext subjectKeyIdentifier=hash)
    {
        "${new[@]}" -subj /CN=test-ca -keyout ca.key -out ca.crt \
            -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
        "${new[@]}" -subj /CN=kube-apiserver -keyout server.key -out server.crt \
            -CA ca.crt -CAkey ca.key -addext authorityKeyIdentifier=keyid \
            -addext keyUsage=critical,digitalSignature -addext extendedKeyUsage=serverAuth \
            -addext subjectAltName=IP:127.0.0.1,DNS:localhost
        openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
    } 2>openssl.log
    printf %s "$(openssl rand -hex 24)" >token
    echo "$(<token),admin,admin,system:masters" >tokens.csv
)

# SIGKILL, because the API server's graceful stop waits for open watches and
# etcd recovers from its log. The caller gets a prompt, predictable exit.
stop_children() {
    trap '' TERM INT
    local children
    children=$(jobs -p)
    # shellcheck disable=SC2086
    [[ -z $children ]] || kill -KILL $children 2>/dev/null || true
    wait 2>/dev/null
    rm -f "$state/kubeconfig" "$state/kubeconfig.new"
}

do_serve() {
    local bin=$1/bin port=$3
    [[ -x $bin/kube-apiserver ]] || die "run 'kube.sh install $1' first"
    mkdir -p "$2"
    state=$(realpath "$2")
    rm -f "$state/kubeconfig"
    make_secrets "$state"

    trap stop_children EXIT
    trap 'exit 0' TERM INT

    local client=http://127.0.0.1:$4 peer=http://127.0.0.1:$5
    # With etcd 3.4 the API server cannot ask for watch progress. Unless etcd volunteers
    # it often, a watch that names no resourceVersion fails with a 504.
    "$bin/etcd" --name test --data-dir "$state/etcd" --logger zap \
        --experimental-watch-progress-notify-interval 250ms \
        --listen-client-urls "$client" --advertise-client-urls "$client" \
        --listen-peer-urls "$peer" --initial-advertise-peer-urls "$peer" \
        --initial-cluster "test=$peer" >"$state/etcd.log" 2>&1 &
    local etcd=$!

    # The endpoint reconciler is off: it refuses a loopback advertise address.
    "$bin/kube-apiserver" --etcd-servers "$client" \
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port "$port" \
        --endpoint-reconciler-type none --service-cluster-ip-range 198.51.100.0/24 \
        --tls-cert-file "$state/server.crt" --tls-private-key-file "$state/server.key" \
        --token-auth-file "$state/tokens.csv" --anonymous-auth=false --authorization-mode RBAC \
        --service-account-issuer https://localhost \
        --service-account-key-file "$state/accounts.key" \
        --service-account-signing-key-file "$state/accounts.key" \
        "${@:6}" >"$state/apiserver.log" 2>&1 &
    local api=$!

    (umask 077 && cat >"$state/kubeconfig.new") <<YAML
apiVersion: v1
kind: Config
current-context: test
contexts:
- name: test
  context: {cluster: test, user: admin, namespace: default}
clusters:
- name: test
  cluster:
    server: https://127.0.0.1:$port
    certificate-authority-data: $(base64 -w0 "$state/ca.crt")
users:
- name: admin
  user: {token: "$(<"$state/token")"}
YAML

    local deadline=$((SECONDS + 120))
    local get=("$bin/kubectl" --cache-dir "$state/cache" --kubeconfig "$state/kubeconfig.new" --request-timeout 2s get --raw)
    until { "${get[@]}" /readyz && "${get[@]}" /api/v1/namespaces/default; } >/dev/null 2>&1; do
        kill -0 "$etcd" 2>/dev/null || die "etcd stopped; see $state/etcd.log"
        kill -0 "$api" 2>/dev/null || die "the API server stopped; see $state/apiserver.log"
        ((SECONDS < deadline)) || die "not ready after 120 s; see $state/apiserver.log"
        sleep 0.3
    done
    mv "$state/kubeconfig.new" "$state/kubeconfig"
    echo "ready https://127.0.0.1:$port"

    wait -n "$etcd" "$api" || true
    die "etcd or the API server stopped; see the logs in $state"
}

case "${1:-}:$#" in
    install:2) install_once "$2" bin/kube-apiserver conda_packages ;;
    serve:[6-9]) do_serve "${@:2}" ;;
    *) die "usage: kube.sh install DIR | kube.sh serve DIR STATE_DIR API_PORT ETCD_PORT ETCD_PEER_PORT [flags...]" ;;
esac
