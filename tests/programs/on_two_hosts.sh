#!/usr/bin/env bash
# Runs `rankstep stress` over two hosts: this network namespace, and a second one behind a veth.
set -euo pipefail
unshare --net sleep 600 &
other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
there="nsenter --net=/proc/$other/ns/net"
ip link add wire type veth peer name wire netns $other
for host in "env 1" "$there 2"; do
    ${host% *} sh -c "ip address add 10.78.0.${host##* }/24 dev wire && ip link set wire up && ip link set lo up"
done
GLOO_SOCKET_IFNAME=wire "$@" --address 10.78.0.1 \
    --node "env VLLM_HOST_IP=10.78.0.1" --node "$there env VLLM_HOST_IP=10.78.0.2"
ip -statistics -json link show wire >wire.json
