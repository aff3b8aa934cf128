#!/usr/bin/env bash
# Test both ends of the ranges in pyproject.toml: the oldest version of each library, and the newest.
# Each end runs the reference and summary tests, or the tests that are given as arguments. With
# --sweep it runs further tests and every script, whose results must equal those under the pinned
# versions in .venv. torch is conda-forge's CPU build, which can lag behind PyPI's.
set -euo pipefail
cd "$(dirname "$0")/.."

command -v micromamba >/dev/null || {
    echo "micromamba is missing: follow 'Micromamba Installation' in the Mamba manual." >&2
    exit 1
}
export root=${XDG_CACHE_HOME:-$HOME/.cache}/knowstream/pythons
sweep=
if [[ ${1-} == --sweep ]]; then
    sweep=1
    set -- tests/{results/test_outputs,build/test_retrieval,model/test_remote,tools/test_show}.py \
        tests/build/test_sources.py::test_{a_folder_saved_by_datasets,hub_data_sets_from_local_copies}
fi
(($#)) || set -- tests/model/test_own_traces.py::test_alone_asks_for_the_slow_way \
    tests/{scripts/test_reference,results/test_stats,files/test_chunks}.py \
    tests/run/test_fingerprint.py \
    tests/model/test_traps.py::test_padding_does_not_move_gpt2s_positions \
    tests/model/test_pretend_gpu.py::test_a_pass_of_one_token_gives_on_a_gpu_what_it_gives_on_the_cpu \
    "tests/model/test_pretend_gpu.py::test_every_script_gives_on_pretend_gpus_what_it_gives_on_the_cpu[two]"

lower_bounds() {
    .venv/bin/python -c '
import re, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
for wanted in project["dependencies"] + project["optional-dependencies"]["dense"]:
    print("{}=={}".format(*re.match(r"([\w-]+)>=([\d.]+)", wanted).groups()))'
}

# install END PYTHON TORCH [OPTIONS OF UV]
install() {
    local end=$1 prefix=$root/$1 conda_packages=("$2" "$3" pip uv)
    shift 3
    # The stamp is written last, so an interrupted or outdated environment is made again.
    if [[ ! -f $prefix/stamp || $(<"$prefix/stamp") != "${conda_packages[*]}" ]]; then
        rm -rf "$prefix"
        micromamba create --quiet --yes --prefix "$prefix" --override-channels \
            --channel conda-forge "${conda_packages[@]}" </dev/null
        echo "${conda_packages[*]}" >"$prefix/stamp"
    fi
    "$prefix/bin/uv" pip install --quiet --python "$prefix/bin/python" --excludes <(echo torch) \
        --requirements pyproject.toml --extra dense pytest hypothesis hatchling "$@"
    echo "$end: $("$prefix/bin/python" --version)"
    "$prefix/bin/uv" pip list --quiet --python "$prefix/bin/python" --format freeze |
        grep -f <(lower_bounds | sed 's/\(.*==\).*/^\1/') | xargs
}

# job {tests|scripts|comparison} {oldest|newest|pinned} [ARGUMENTS OF PYTEST]
# Jobs run side by side, so each prints its output in one piece.
job() {
    local kind=$1 versions=$2 python=$root/$2/bin/python output status=0
    [[ $versions != pinned ]] || python=.venv/bin/python
    case $kind in
    tests) set -- -m pytest -q -p no:cacheprovider "${@:3}" ;;
    scripts) set -- tests/support/every_script.py run "$root/results/$versions" ;;
    comparison) set -- tests/support/every_script.py compare "$root"/results/{pinned,"$versions"} ;;
    esac
    output=$(OMP_NUM_THREADS=1 "$python" "$@" 2>&1) || status=1
    printf '== %s, %s versions: %s s\n%s\n' "$kind" "$versions" "$SECONDS" "$output"
    return $status
}
export -f job

install oldest python=3.12 "$(lower_bounds | sed -n 's/^torch==/pytorch-cpu=/p')" \
    --constraints <(lower_bounds)
# With no bound on torch, conda would take an older one for the sake of a newer Python.
install newest python "$(sed -n 's/^torch==/pytorch-cpu>=/p' requirements.txt)" --upgrade

export PYTHONPATH=$PWD/common
unset PYTHONDONTWRITEBYTECODE # uv compiles nothing, so every start would be slow
rm -rf "$root/results"
status=0
jobs=("tests "{oldest,newest})
[[ -z $sweep ]] || jobs+=("scripts "{oldest,newest,pinned})
printf '%s\n' "${jobs[@]}" | xargs -P "$(nproc)" -I {} bash -c 'job {} "$@"' job "$@" || status=1
if [[ $sweep ]]; then
    printf '%s\n' oldest newest | xargs -P "$(nproc)" -I {} bash -c 'job comparison {}' || status=1
fi
exit $status
