#!/bin/bash
# A tour of acme and libacm on a simulated subnet. `make demo` runs it.
set -euo pipefail

show() {
    printf '\n$ %s\n' "$1"
    eval "$1"
}

# A free port, so that the tour meets no other daemon.
port=$(python -c 'import socket; print(socket.create_server(("127.61.25.1", 0)).getsockname()[1])')
echo "\$ ibacm --simulate 4 --port $port &"
exec {banner}< <(exec ibacm --simulate 4 --port "$port")
subnet=$!
trap 'kill $subnet 2>/dev/null && wait $subnet' EXIT
head -n 1 <&$banner | grep .

show "export IBACM_SERVICE=127.61.25.1:$port"
show "acme -f n -s host1 -d host2 -v"
show "python -c '
import libacm
path = libacm.resolve(\"192.0.2.3\")
print(f\"LID {path.dlid}, GID {path.dgid}, MTU {path.mtu_bytes}, {path.rate_gbps} Gb/s\")'"
show "acme cache warm 'host[1-4]'"
show "acme cache list"
show "acme cache fetch"
show "acme hosts"
show "acme status"
show "acme usage"
show "acme cache flush host2"
show "acme reload"
show "acme doctor 192.0.2.2"
show "acme metrics | grep ^ibacm_resolve_total"
show "acme doctor -S '127.61.25.[1-4]:$port'"
show "acme -P '127.61.25.[1-4]:$port'"
