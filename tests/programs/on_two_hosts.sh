#!/usr/bin/env bash
# on_two_hosts.sh DEBIAN COMMAND...: runs a rankstep command over two hosts. The first is this
# network namespace. The second has its own network and process ids, and is reached through a real
# sshd, which is unpacked in DEBIAN. Call it in a network namespace of its own.
set -euo pipefail
debian=$1
shift
export LD_LIBRARY_PATH=$(echo "$debian"/usr/lib/*-linux-gnu)
bin=$debian/usr/bin
for key in host user; do "$bin/ssh-keygen" -q -t ed25519 -N "" -f "$key.key"; done
echo "[10.78.0.2]:2222 $(cat host.key.pub)" >known_hosts
echo "tester:x:1000:1000::$PWD:/bin/sh" >passwd
cat >sshd_config <<CONF
ListenAddress 10.78.0.2:2222
HostKey $PWD/host.key
AuthorizedKeysFile $PWD/user.key.pub
PidFile none
StrictModes no
CONF
# Not as root, so that sshd needs no account or folder of the system's.
unshare --net --pid --fork --kill-child --mount-proc bash -c '
    mount --bind passwd /etc/passwd
    touch has-network
    until ip address add 10.78.0.2/24 dev wire 2>/dev/null; do sleep 0.05; done
    ip link set wire up && ip link set lo up
    unshare --map-user=1000 --map-group=1000 "$0" -D -e -f sshd_config 2>sshd.log
    exit' "$debian/usr/sbin/sshd" &
other=$!
trap 'kill -KILL $other' EXIT
until [ -e has-network ]; do sleep 0.05; done
ip link add wire type veth peer name wire netns $other
ip address add 10.78.0.1/24 dev wire && ip link set wire up && ip link set lo up
until grep -qs listening sshd.log; do kill -0 $other && sleep 0.05 || exit; done

ssh="$bin/ssh -F none -p 2222 -o BatchMode=yes -o UserKnownHostsFile=known_hosts -i user.key tester@10.78.0.2"
here="env GLOO_SOCKET_IFNAME=wire VLLM_HOST_IP=10.78.0"
status=0
"$@" --address 10.78.0.1 --node "$here.1" --node "$ssh $here.2" || status=$?
$ssh 'cat /proc/[0-9]*/comm' >left-behind
ip -statistics -json link show wire >wire.json
exit $status
