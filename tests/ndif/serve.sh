#!/usr/bin/env bash
# The half of run.sh that runs inside its namespaces: start the server, then run the command.
#
#   serve.sh PREFIX STATE COMMAND...
set -euo pipefail

here=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source=tests/ndif/common.sh
source "$here/common.sh"

# Anywhere else, the mounts below would change the machine itself.
(($$ == 1)) || die "start this through run.sh"

prefix=$1
state=$2
shift 2
logs=$state/logs

api_url=http://127.0.0.1:8001
hub_port=8099
hub_url=http://127.0.0.1:$hub_port
store_port=9000
store_url=http://127.0.0.1:$store_port
database_url=postgresql://ndif@127.0.0.1:5432/postgres
untrusted_key=11111111-1111-4111-8111-111111111111
trusted_key=22222222-2222-4222-8222-222222222222

model_actor=cpu_model.CpuModel
if [[ $KNOWSTREAM_NDIF_CACHES == withheld ]]; then
    model_actor=withholding_model.WithholdingModel
fi

hub_settings=(
    HF_ENDPOINT="$hub_url"
    HF_HUB_DISABLE_TELEMETRY=1
    HF_HUB_DISABLE_UPDATE_CHECK=1
    HF_HUB_DISABLE_XET=1
)

server_settings=(
    PATH="$prefix/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    HOME="$state/home"
    TMPDIR="$state/tmp"
    LANG=C.UTF-8
    OMP_NUM_THREADS=1
    PYTHONPATH="$here"
    HF_HOME="$state/server-cache"
    KNOWSTREAM_TEST_TRAFFIC="$state/traffic"
    "${hub_settings[@]}"

    # Keep Ray and the S3 client from looking for a cloud, a route out or a place to report to.
    AWS_EC2_METADATA_DISABLED=true
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
    RAY_USAGE_STATS_ENABLED=0
    RAY_USAGE_STATS_REPORT_URL="$hub_url/usage"
    NDIF_INFLUX_ENABLED=false

    # NDIF ignores a node without a GPU, so claim one, large enough that no model is evicted.
    RAY_OVERRIDE_RESOURCES='{"CPU": 2, "GPU": 1, "cuda_memory_bytes": 64000000000,
        "object_store_memory": 300000000}'
    RAY_AUTH_MODE=token
    RAY_worker_niceness=0 # Jobs have time limits, so they must not give way to other tests.
    NDIF_DEFAULT_MODEL_ACTOR_CLASS="$model_actor"
    NDIF_CONTROLLER_IMPORT_PATH=compatible_controller.CompatibleController

    NDIF_HOME="$state/ndif"
    NDIF_API_URL="$api_url"
    NDIF_POSTGRES_URL="$database_url"
    NDIF_REDIS_URL=redis://127.0.0.1:6379
    NDIF_RAY_ADDRESS=ray://127.0.0.1:10001
    NDIF_RAY_TEMP_DIR="$state/ray"
    NDIF_OBJECT_STORE_URL="$store_url"
    NDIF_OBJECT_STORE_BUCKET=ndif-results
    NDIF_OBJECT_STORE_ACCESS_KEY=knowstream
    NDIF_OBJECT_STORE_SECRET_KEY=knowstream
    AWS_ACCESS_KEY_ID=knowstream
    AWS_SECRET_ACCESS_KEY=knowstream

    NDIF_DEFAULT_DTYPE="$KNOWSTREAM_NDIF_DTYPE"
    NDIF_DEFAULT_EXECUTION_TIMEOUT_SECONDS="$KNOWSTREAM_NDIF_TIMEOUT"
    NDIF_AUTOSCALING_MAX_REPLICAS=1
    NDIF_STATUS_TTL_S=1 # By default a new deployment can stay unlisted for a minute.
    NDIF_SANDBOX_POOL_SIZE=1 # Each spare runner is a Python process with torch loaded.
)

# server [NAME=VALUE...] PROGRAM...: run with the server's settings and none of the caller's.
server() {
    env -i --chdir="$state/home" "${server_settings[@]}" "$@" </dev/null
}

# await WHAT PROBE...: repeat PROBE until it succeeds.
await() {
    local deadline=$((SECONDS + 240))
    until server "${@:2}" >"$logs/last-probe.log" 2>&1; do
        ((SECONDS < deadline)) || die "$1 did not come up"
        sleep 0.5
    done
}

isolate() {
    ip link set lo up
    echo "127.0.0.1 localhost $(uname -n)" >"$state/hosts"
    echo "nameserver 127.0.0.1" >"$state/resolv.conf"
    mount --bind "$state/hosts" /etc/hosts
    if [[ -e /etc/resolv.conf ]]; then
        mount --bind "$state/resolv.conf" /etc/resolv.conf
    fi
    # Ray and PostgreSQL would leave their shared memory behind.
    mount -t tmpfs tmpfs /dev/shm
}

start_hub() {
    server python "$here/hub.py" "$state/hub" "$hub_port" >"$logs/hub.log" 2>&1 &
}

start_store() {
    server MINIO_ROOT_USER=knowstream MINIO_ROOT_PASSWORD=knowstream MINIO_UPDATE=off \
        MINIO_BROWSER=off minio server --address "127.0.0.1:$store_port" "$state/store" \
        >"$logs/store.log" 2>&1 &
}

start_database() {
    # PostgreSQL must not run as root, but is usually installed under root's closed home folder.
    # So it runs as nobody, keeping only the right to read; the secure bit lets access(2) see that.
    local nobody=(
        setpriv --reuid=65534 --regid=65534 --clear-groups --securebits=+no_setuid_fixup
        --inh-caps=+dac_read_search --ambient-caps=+dac_read_search
    )
    local data=$state/database
    install -d -o 65534 -g 65534 "$data"
    server "${nobody[@]}" initdb --auth=trust --username=ndif --no-sync "$data"
    server "${nobody[@]}" postgres -D "$data" -h 127.0.0.1 -k "$data" &
}

add_keys() {
    server psql --quiet --set=ON_ERROR_STOP=1 --file="$here/keys.sql" \
        --set=untrusted_key="$untrusted_key" --set=trusted_key="$trusted_key" "$database_url"
}

start_ndif() {
    # Without this file Ray asks the cloud metadata addresses, even with usage reports off.
    echo '{}' >"$state/home/ray_bootstrap_config.yaml"
    server ray get-auth-token --generate >/dev/null
    server ndif start redis ray
    # nnsight adds .save to every Python object. That breaks an import that anyio makes on the
    # first request over 1 MiB, so it is switched off in the API, which runs no traces.
    echo 'APP: {PYMOUNT: false}' >"$state/api.yaml"
    server NNSIGHT_CONFIG="$state/api.yaml" ndif start api
}

set_client_environment() {
    # Drop the caller's real keys, caches, proxies and offline switches.
    unset "${!HF_@}" "${!HUGGING@}" "${!NDIF_@}" TRANSFORMERS_CACHE TRANSFORMERS_OFFLINE \
        http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY
    export "${hub_settings[@]}"
    export HF_HOME=$state/client-cache
    export NDIF_HOST=$api_url
    export NDIF_API_KEY=$untrusted_key
    export KNOWSTREAM_TEST_TRUSTED_KEY=$trusted_key
    export KNOWSTREAM_TEST_HUB=$state/hub
    export KNOWSTREAM_TEST_TRAFFIC=$state/traffic
}

# The kernel ends the remaining processes when this one exits.
finish() {
    local status=$?
    trap '' INT TERM
    set +e
    if [[ -z ${client:-} ]]; then
        say "the server did not start" >&"$stderr"
        status=125
    elif kill -0 "$client" 2>/dev/null; then
        # Interrupted. Ctrl-C has reached the command too: let it print its summary.
        timeout 5 tail --pid="$client" --sleep-interval=0.1 -f /dev/null
    fi
    # NDIF's runners listen in /tmp. This table lists the sockets of this namespace only.
    grep -o '/tmp/sbx-[0-9a-f]*\.sock$' /proc/net/unix | xargs rm -f
    exit "$status"
}
exec {stderr}>&2
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

mkdir "$state"/{home,tmp,hub,store,traffic,server-cache,client-cache}
isolate
start_hub
start_store
start_database >"$logs/database.log" 2>&1
await PostgreSQL pg_isready --dbname="$database_url"
add_keys
start_ndif >"$logs/start.log" 2>&1
await "the model hub" curl --silent --max-time 5 "$hub_url"
await "the object store" python "$here/create_bucket.py"
await NDIF curl --silent --fail --max-time 5 "$api_url/connected"
say "server ready after $SECONDS s"

set_client_environment
env --default-signal=INT,QUIT "$@" <&0 {stderr}>&- &
client=$!
wait "$client"
