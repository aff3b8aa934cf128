#!/usr/bin/env bash
# Test the other supported Pythons, and both ends of the ranges in pyproject.toml: 3.12 with the
# oldest version of each dependency, and 3.13 with the newest. torch is conda-forge's CPU build.
# Arguments go to pytest, in place of the tests that are chosen below.
set -euo pipefail
cd "$(dirname "$0")/.."

command -v micromamba >/dev/null || {
    echo "micromamba is missing: follow 'Micromamba Installation' in the Mamba manual." >&2
    exit 1
}
root=${XDG_CACHE_HOME:-$HOME/.cache}/knowstream/pythons
mkdir -p "$root"
(($#)) || set -- tests/test_{released,fast_paths,notebook,shards,remote,outputs,own_cases,fingerprint}.py

oldest() {
    .venv/bin/python -c '
import re, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for wanted in project["dependencies"] + project["optional-dependencies"]["dense"]:
    print("{}=={}".format(*re.match(r"([\w-]+)>=([\d.]+)", wanted).groups()))'
}

check() {
    local prefix=$root/$1 torch=$2 pins=$3
    if [[ ! -x $prefix/bin/python ]]; then
        micromamba create --quiet --yes --prefix "$prefix" --override-channels \
            --channel conda-forge "python=$1" pip "$torch" </dev/null
    fi
    shift 3
    "$prefix/bin/python" -m pip install --quiet --root-user-action=ignore \
        --constraint <(echo "$pins") --editable '.[dev,dense]'
    "$prefix/bin/python" -m knowstream doctor
    "$prefix/bin/python" -m pytest -q -n auto --maxprocesses 4 --dist loadfile "$@"
}

check 3.12 "$(oldest | sed -n 's/^torch==/pytorch-cpu=/p')" "$(oldest)" "$@"
check 3.13 pytorch-cpu "" "$@"
