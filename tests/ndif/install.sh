#!/usr/bin/env bash
# Install the NDIF server and its services in the folder PREFIX, unless they are there already.
#
#   install.sh PREFIX
set -euo pipefail

# shellcheck source=tests/ndif/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

prefix=$1
# The store is MinIO. SeaweedFS delays one of two writes that meet by a second, so a short job's
# QUEUED can overwrite its COMPLETED, and the client then waits for ever.
conda_packages=(python=3.12 pip pytorch-cpu=2.13 redis-server=8 minio-server postgresql=18)
# Ray is pinned because the settings in serve.sh that keep it quiet are specific to its version.
pip_packages=('ndif[api,ray]==0.1.2' nnsight==0.8.1 transformers==5.22.2 ray==2.61.0 asyncpg)

mkdir -p "$(dirname "$prefix")"
exec {lock}>"$prefix.lock"
flock "$lock"

# The stamp is written last, so an interrupted or outdated installation is made again.
stamp=$prefix.stamp
wanted="${conda_packages[*]} ${pip_packages[*]}"
if [[ -x $prefix/bin/ndif && -f $stamp && $(<"$stamp") == "$wanted" ]]; then
    exit 0
fi

command -v micromamba >/dev/null ||
    die "micromamba is missing: follow 'Micromamba Installation' in the Mamba manual, and put it on PATH"
if [[ -e $stamp ]]; then
    rm -rf "$prefix"
elif [[ -e $prefix ]]; then
    die "$prefix was not made by this script: move it, or set KNOWSTREAM_NDIF_DIR"
fi
: >"$stamp"

say "installing the server in $prefix"
unset PYTHONPATH PYTHONHOME
export PYTHONNOUSERSITE=1
log=$prefix.log
if ! {
    micromamba create --yes --prefix "$prefix" --override-channels --channel conda-forge \
        "${conda_packages[@]}" &&
        "$prefix/bin/python" -m pip install --root-user-action=ignore "${pip_packages[@]}"
} </dev/null >"$log" 2>&1; then
    tail -n 20 "$log" >&2
    die "the whole log is in $log"
fi
echo "$wanted" >"$stamp"
