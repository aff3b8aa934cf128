#!/usr/bin/env bash
# Run a command against a real NDIF server, on a CPU and cut off from every network.
#
#   tests/ndif/run.sh COMMAND...
#
# Needs Linux and root. Exits with COMMAND's status, or 125 if the server could not be started.
#
# Settings:
#   KNOWSTREAM_NDIF_DIR      where the server is installed (~/.cache/knowstream/ndif, 2.7 GB)
#   KNOWSTREAM_NDIF_DTYPE    the precision models are served in (float32)
#   KNOWSTREAM_NDIF_TIMEOUT  the time limit of a job, in seconds (300)
#   KNOWSTREAM_NDIF_CACHES   `given`, as in ndif 0.1.2, or `withheld`, as in later code: then a
#                            sandboxed job can neither read a KV cache nor pass one in (given)
#
# COMMAND is given:
#   NDIF_HOST                    the server
#   NDIF_API_KEY                 an ordinary key: its jobs run in NDIF's sandbox
#   KNOWSTREAM_TEST_TRUSTED_KEY  a key whose jobs run beside the real weights
#   HF_ENDPOINT                  a stand-in for the model hub
#   HF_HOME                      an empty model cache, which the server does not share
#   KNOWSTREAM_TEST_HUB          a folder: a model and tokenizer saved to <org>/<name> under it
#                                become the repo <org>/<name>, which the server deploys on demand
#   KNOWSTREAM_TEST_TRAFFIC      a folder: where caches are withheld, <job id>.json in it counts the
#                                messages and bytes that crossed the sandbox's socket
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source=tests/ndif/common.sh
source "$here/common.sh"

export KNOWSTREAM_NDIF_DTYPE=${KNOWSTREAM_NDIF_DTYPE:-float32}
export KNOWSTREAM_NDIF_TIMEOUT=${KNOWSTREAM_NDIF_TIMEOUT:-300}
export KNOWSTREAM_NDIF_CACHES=${KNOWSTREAM_NDIF_CACHES:-given}

(($#)) || die "usage: $0 COMMAND..."
((EUID == 0)) || die "run this as root: it creates network, mount and process namespaces"
[[ $KNOWSTREAM_NDIF_DTYPE =~ ^(float32|float16|bfloat16)$ ]] ||
    die "KNOWSTREAM_NDIF_DTYPE must be float32, float16 or bfloat16"
[[ $KNOWSTREAM_NDIF_TIMEOUT =~ ^[1-9][0-9]*$ ]] ||
    die "KNOWSTREAM_NDIF_TIMEOUT must be a positive whole number of seconds"
[[ $KNOWSTREAM_NDIF_CACHES =~ ^(given|withheld)$ ]] ||
    die "KNOWSTREAM_NDIF_CACHES must be given or withheld"
command -v -- "$1" >/dev/null || die "$1: command not found"
for need in unshare:util-linux setpriv:util-linux flock:util-linux mount:mount ip:iproute2 \
    pgrep:procps curl:curl; do
    command -v "${need%:*}" >/dev/null ||
        die "${need%:*} is missing: on Debian or Ubuntu, run 'apt-get install ${need#*:}'"
done

prefix=$(realpath -m "${KNOWSTREAM_NDIF_DIR:-$HOME/.cache/knowstream/ndif}")/env
"$here/install.sh" "$prefix" || exit 125

# Not under TMPDIR: Ray puts Unix sockets here, and their paths are limited to 107 bytes.
state=$(mktemp -d /tmp/knowstream-ndif.XXXXXX)
mkdir "$state/logs"

finish() {
    local status=$?
    trap '' INT TERM HUP
    local init
    if [[ -n ${sandbox:-} ]] && init=$(pgrep -P "$sandbox"); then
        kill "$init" 2>/dev/null || true
    fi
    wait
    if ((status == 0)); then
        rm -rf "$state"
    else
        mv "$state"/ray/session_latest/logs "$state/logs/ray" 2>/dev/null || true
        mv "$state"/ndif/logs "$state/logs/ndif" 2>/dev/null || true
        find "$state" -mindepth 1 -maxdepth 1 ! -name logs -exec rm -rf {} +
        say "exit status $status; the server's logs are in $state/logs"
    fi
    exit "$status"
}
trap finish EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

# serve.sh is process 1 of its namespace. When it ends, the kernel ends every other process there,
# and the namespaces go with them; --pdeathsig and --kill-child see to that even if this script is
# killed outright. It runs in the background so that the traps above fire at once, which means
# asking for standard input and SIGINT back.
env --default-signal=INT,QUIT setpriv --pdeathsig KILL \
    unshare --net --ipc --pid --mount-proc --kill-child \
    "$here/serve.sh" "$prefix" "$state" "$@" <&0 &
sandbox=$!
wait "$sandbox"
