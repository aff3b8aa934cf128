#!/usr/bin/env bash
# Measure what docs/findings.md reports, and copy its tables and figures into figures/.
#
#     benchmarks/findings.sh DATA [PART...]
#
# DATA is the folder with the files that the page lists. The parts are the functions below; by
# default all of them run. The work goes on in the background, and the same command resumes it.
# RUNS names the folder for the runs and the log. With FOREGROUND=1 the script waits.
set -euo pipefail
PARTS=(facts ortu dial dial_gpt2)
S=HuggingFaceTB/SmolLM2
GPT2=openai-community/gpt2

# Copy a run's files into figures/, with a mark in their names: keep RUN MARK FILE...
keep() {
    local run=$1 mark=$2 file name
    shift 2
    for file; do
        name=$(basename "$file")
        cp "$run/$file" "$FIGURES/${name%.*}_$mark.${name##*.}"
    done
}

# The report's verdicts, without the path of this machine: keep_claims RUN MARK
keep_claims() {
    knowstream report "$1"
    sed "s|$RUNS/|runs/|g" "$1/claims.csv" >"$FIGURES/claims_$2.csv"
}

# Ghosh's claims on SmolLM2-135M, with random weights, and under other choices.
facts() {
    local run=$RUNS/facts-135m weights
    knowstream build-passages --run "$run" --model $S-135M --dataset "$DATA/known_1000.json" \
        --limit 330 --segments 3 --max-new-tokens 3 --conditions gold,random
    for weights in "" --untrained; do
        knowstream attention-flow --run "$run" --kind known $weights
        knowstream knockout --run "$run" --kind known --edge 'subject>last' $weights
        knowstream causal-tracing --run "$run" --kind known --conditions closed_book,gold \
            --roles last_subject --components residual --samples 2 $weights
    done
    knowstream robustness --run "$run"
    keep_claims "$run" 135m_facts
    keep "$run" 135m_facts robustness_tests.csv figures/robustness.png
}

# Ortu et al.'s experiment, and whether 10 finds their heads.
ortu() {
    local run=$RUNS/ortu-gpt2 file=$DATA/conflicts/ortu-gpt2.json.gz target
    python "$ROOT/benchmarks/ortu.py" "$file" --factor 1,2,5,100
    knowstream build-passages --run "$run" --model $GPT2 --dataset "$file" --limit 200 \
        --max-new-tokens 3 --conditions gold,fake
    for target in external internal; do
        knowstream heads --run "$run" --kind known --conditions fake --target $target
    done
}

# A run's chosen settings on Ortu et al.'s facts: transfer RUN MODEL LIMIT MARK
transfer() {
    knowstream build-passages --run "$1-other" --model "$2" --limit "$3" --max-new-tokens 3 \
        --dataset "$DATA/conflicts/ortu-gpt2.json.gz" --conditions gold,fake
    knowstream peers --run "$1-other" --chosen-in "$1" --text "$TEXT"
    keep "$1" "$4" peers_report.csv
    keep "$1-other" "$4" peers_transfer.csv
}

dial() {
    local run=$RUNS/dial-135m
    knowstream build-passages --run "$run" --model $S-135M --dataset "$DATA/known_1000.json" \
        --segments 3 --max-new-tokens 3 --conditions gold,fake,random
    knowstream gates --run "$run" --find-share 0.6
    knowstream kape --run "$run" --kind fact --find-share 0.6
    knowstream dial --run "$run" --select effect --find-share 0.6
    knowstream heads --run "$run" --kind fact --limit 100
    knowstream gates --run "$run" --method heads --find-share 0.6
    knowstream peers --run "$run" --text "$TEXT"
    transfer "$run" $S-135M 300 135m
    keep "$run" 135m figures/peers_facts.png
    cp "$run"/dial_gates_*.json "$FIGURES"
}

dial_gpt2() {
    local run=$RUNS/dial-gpt2
    knowstream build-passages --run "$run" --model $GPT2 --dataset "$DATA/known_1000.json" \
        --limit 500 --segments 3 --max-new-tokens 3 --conditions gold,fake,random
    knowstream gates --run "$run" --cases-per-step 8
    knowstream peers --run "$run" --strength 0.5,1 --text "$TEXT"
    transfer "$run" $GPT2 200 gpt2
}

fail() {
    echo "Error: $*" >&2
    exit 1
}

ROOT=$(cd "$(dirname "$0")/.." && pwd)
[[ -f ${1:-}/known_1000.json ]] || fail "Give the data's folder first. It has known_1000.json."
DATA=$(cd "$1" && pwd) FIGURES=$ROOT/figures PATH=$ROOT/.venv/bin:$PATH
TEXT=$DATA/wikipedia/psgs_sample.tsv.gz
shift
command -v knowstream >/dev/null || fail "knowstream is not installed. Run \`make install\` first."
for part; do
    [[ " ${PARTS[*]} " == *" $part "* ]] || fail "There is no part $part. Choose from ${PARTS[*]}."
done
mkdir -p "${RUNS:=$ROOT/runs/findings}"
RUNS=$(cd "$RUNS" && pwd)
if [[ -z ${FOREGROUND:-} ]]; then
    FOREGROUND=1 RUNS=$RUNS nohup "$0" "$DATA" "$@" >>"$RUNS/log.txt" 2>&1 &
    echo "Running as process $!. Follow it with: tail -f $RUNS/log.txt"
    exit
fi
for part in ${*:-${PARTS[*]}}; do
    "$part"
    echo "Finished the part $part."
done
