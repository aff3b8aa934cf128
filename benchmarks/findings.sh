#!/usr/bin/env bash
# Measure what docs/findings.md reports, and copy its tables and figures into figures/.
#
#     benchmarks/findings.sh DATA [PART...]
#
# DATA is a folder with these files:
#
#     known_1000.json           ROME's known facts (Meng et al., 2022)
#     nq/nq-open-20_...         the first 330 Natural Questions (Kwiatkowski et al., 2019), with the
#                               20 passages of Liu et al., 2023
#     triviaqa/...bm25-top10    750 questions of TriviaQA (Joshi et al., 2017), ranked by BM25 over
#                               20,231 passages that include the gold ones
#     hotpotqa/...ctxs          500 questions of HotpotQA's distractor setting (Yang et al., 2018)
#     conflicts/ortu-gpt2       Ortu et al.'s full_data_sampled_gpt2_with_subjects.json, gzipped
#     oracles/ioi-gpt2.json     prompts and grids from TransformerLens's notebooks; see ioi.py
#     wikipedia/psgs_sample     passages in DPR's format, of which the first 32 give the perplexity
#
# The end of this script has their whole names. PARTS names the parts; by default all of them run.
# Those from `controls` to `heads`, and `dial`, need the runs of the parts before them.
# The work goes on in the background, and the same command resumes it.
# RUNS names the folder for the runs and the log. With FOREGROUND=1 the script waits.
set -euo pipefail
PARTS=(facts questions controls facts_360m questions_360m facts_1700m questions_1700m instruct
    comparisons heads passages rome ortu circuit circuit_gpt2 dial)
S=HuggingFaceTB/SmolLM2
GPT2=openai-community/gpt2

# Copy a run's files into figures/, with a mark in their names: keep RUN MARK FILE...
# Tables lose the path of this machine.
keep() {
    local run=$1 mark=$2 file name copy
    shift 2
    for file; do
        name=$(basename "$file")
        copy=$FIGURES/${name%.*}_$mark.${name##*.}
        case $file in
            *.csv) sed "s|$RUNS/|runs/|g" "$run/$file" >"$copy" ;;
            *) cp "$run/$file" "$copy" ;;
        esac
    done
}

# The report's verdicts: keep_claims RUN MARK
keep_claims() {
    knowstream report "$1"
    keep "$1" "$2" claims.csv
}

# What Ghosh's claims need: ghosh RUN [OPTION...]
ghosh() {
    knowstream attention-flow --kind known --run "$@"
    knowstream knockout --kind known --edge 'subject>last' --run "$@"
    knowstream causal-tracing --kind known --roles last_subject --components residual \
        --samples 2 --run "$@"
}

# What Wang's claims need, but for W8 and W9: wang RUN [OPTION...]
wang() {
    knowstream attention-flow --conditions gold,fake,hard,random --run "$@"
    knowstream saliency --conditions gold --run "$@"
    knowstream logit-lens --conditions gold,fake --run "$@"
    knowstream knockout --conditions gold,random --run "$@"
}

# W8 and W9. Half of the questions select the neurons, and the rest test them: neurons RUN [OPTION...]
neurons() {
    knowstream kape --run "$@"
    knowstream deactivate --conditions gold,hard_minus --run "$@"
}

# Other borders for the claims that need no model for it, which leaves out W7: borders RUN MARK
borders() {
    knowstream robustness --run "$1" --choices earlier-stages,later-stages \
        --claims W1,W2,W3,W4,W6,W10,W11,W12
    keep "$1" "$2" robustness_tests.csv
}

# The claims leave out a subject that is a prompt's first token, so those facts are not measured.
# This writes the other facts: later_subjects FILE
later_subjects() {
    python - "$DATA/known_1000.json" "$1" <<'END'
import sys
import pandas as pd

facts = pd.read_json(sys.argv[1], dtype=False)
opens = [fact.prompt.startswith(fact.subject) for fact in facts.itertuples()]
facts[~pd.Series(opens)].to_json(sys.argv[2], orient="records")
END
}

# Ghosh's claims on SmolLM2-135M, with random weights, and under other choices.
facts() {
    local run=$RUNS/facts-135m
    later_subjects "$RUNS/later_subjects.json"
    knowstream build-passages --run "$run" --model $S-135M --dataset "$RUNS/later_subjects.json" \
        --segments 3 --max-new-tokens 3 --conditions gold,random
    ghosh "$run"
    ghosh "$run" --untrained
    knowstream robustness --run "$run"
    keep_claims "$run" 135m_facts
    keep "$run" 135m_facts robustness_tests.csv figures/robustness.png
}

facts_360m() {
    local run=$RUNS/facts-360m
    knowstream build-passages --run "$run" --model $S-360M --cases-from "$RUNS/facts-135m" \
        --max-new-tokens 3 --conditions gold,random
    ghosh "$run"
    keep_claims "$run" 360m_facts
}

# Wang's claims on SmolLM2-135M. The other models take their questions and passages from this run.
questions() {
    local run=$RUNS/135m
    knowstream build-passages --run "$run" --model $S-135M --limit 36 --subjects given \
        --dataset "$NQ" --dataset "$TRIVIAQA" --dataset "$HOTPOTQA"
    wang "$run"
    neurons "$run"
}

# The same with random weights, and under other choices.
controls() {
    local run=$RUNS/135m
    wang "$run" --untrained
    neurons "$run" --untrained
    knowstream robustness --run "$run"
    keep_claims "$run" 135m_questions
    keep "$run" 135m_questions robustness_tests.csv figures/robustness.png
    keep "$run" 135m table2.csv figures/{logit_lens,knockout_stages}_questions.png
}

questions_360m() {
    local run=$RUNS/360m
    knowstream build-passages --run "$run" --model $S-360M --cases-from "$RUNS/135m"
    wang "$run"
    neurons "$run"
    borders "$run" 360m_questions
    keep_claims "$run" 360m_questions
}

facts_1700m() {
    local run=$RUNS/facts-1.7b
    knowstream build-passages --run "$run" --model $S-1.7B --cases-from "$RUNS/facts-135m" \
        --limit 70 --max-new-tokens 3 --conditions gold,random
    ghosh "$run"
    keep_claims "$run" 1.7b_facts
}

# The claims that need only the gold passage.
questions_1700m() {
    local run=$RUNS/1.7b
    knowstream build-passages --run "$run" --model $S-1.7B --cases-from "$RUNS/135m" --limit 10 \
        --conditions gold
    knowstream attention-flow --run "$run"
    knowstream saliency --run "$run"
    borders "$run" 1.7b_questions
    keep_claims "$run" 1.7b_questions
}

instruct() {
    local run=$RUNS/135m-instruct
    knowstream build-passages --run "$run" --model $S-135M-Instruct --cases-from "$RUNS/135m" \
        --conditions gold,fake
    knowstream attention-flow --run "$run"
    knowstream saliency --run "$run" --conditions gold
    knowstream logit-lens --run "$run"
    knowstream robustness --run "$run" --choices chat --claims W1,W2,W3,W5,W11
    keep_claims "$run" 135m_instruct
    keep "$run" 135m_instruct robustness_tests.csv
}

comparisons() {
    knowstream compare "$RUNS"/{135m,360m,1.7b,135m/untrained} --out "$RUNS/compared-sizes"
    keep "$RUNS/compared-sizes" sizes attention_flow.png saliency.png
    knowstream compare "$RUNS"/{135m,135m-instruct} --out "$RUNS/compared-instruct"
    keep "$RUNS/compared-instruct" base_and_instruct attention_flow.png claims.csv
}

heads() {
    knowstream heads --run "$RUNS/135m"
    keep "$RUNS/135m" 135m figures/knockout_heads_questions.png
}

passages() {
    local run=$RUNS/many
    knowstream build-passages --run "$run" --model $S-135M --dataset "$NQ" --limit 30 \
        --conditions gold --subjects given --max-new-tokens 8 --passages 5
    knowstream many-passages --run "$run"
    keep "$run" 135m passage_positions.csv figures/passage_positions_questions.png
}

# Causal tracing without a context, as in Meng et al.'s ROME.
rome() {
    local run=$RUNS/rome-gpt2
    knowstream build-passages --run "$run" --model $GPT2 --dataset "$DATA/known_1000.json" \
        --limit 375 --max-new-tokens 3 --conditions closed_book
    knowstream causal-tracing --run "$run" --kind known --conditions closed_book \
        --roles last_subject,last --samples 3
    keep "$run" gpt2 figures/causal_tracing_samples_3_known_facts.png
}

# Ortu et al.'s experiment, and whether 10 finds their heads.
ortu() {
    local run=$RUNS/ortu-gpt2 target
    python "$ROOT/benchmarks/ortu.py" "$ORTU" --factor 1,2,5,100
    knowstream build-passages --run "$run" --model $GPT2 --dataset "$ORTU" --limit 200 \
        --max-new-tokens 3 --conditions gold,fake
    for target in external internal; do
        knowstream heads --run "$run" --kind known --conditions fake --target $target
    done
}

# Ortu et al.'s facts, beside a run of ROME's: other_facts RUN MODEL LIMIT
other_facts() {
    knowstream build-passages --run "$1-other" --model "$2" --limit "$3" --max-new-tokens 3 \
        --dataset "$ORTU" --conditions gold,fake
}

# A small model knows few questions, so only those get passages: known_questions RUN MODEL
known_questions() {
    local common=(--model "$2" --max-new-tokens 6 --subjects given)
    knowstream build-passages --run "$1-closed" "${common[@]}" --dataset "$TRIVIAQA" \
        --conditions closed_book
    python - "$1-closed/cases.jsonl" "$TRIVIAQA" "$1-closed/known.json" <<'END'
import sys
import pandas as pd

cases, rows = pd.read_json(sys.argv[1], lines=True), pd.read_json(sys.argv[2])
known = cases.question[cases.cem == 1]
rows[rows.question.isin(known)].to_json(sys.argv[3], orient="records")
END
    knowstream build-passages --run "$1" "${common[@]}" --dataset "$1-closed/known.json" \
        --conditions gold,fake
}

circuit() {
    local run=$RUNS/dial-135m other
    knowstream build-passages --run "$run" --model $S-135M --dataset "$DATA/known_1000.json" \
        --segments 3 --max-new-tokens 3 --conditions gold,fake,random
    knowstream circuit --run "$run" --find-share 0.6
    knowstream circuit --run "$run" --find-share 0.6 --untrained --limit 400
    other_facts "$run" $S-135M 300
    known_questions "$run-questions" $S-135M
    for other in other questions; do
        knowstream circuit --run "$run-$other" --found-in "$run"
        keep "$run-$other" "135m_$other" circuit_curve.csv
    done
    keep "$run" 135m circuit_curve.csv figures/circuit_known_facts.png
    keep "$run/untrained" 135m_untrained circuit_gap.csv
}

circuit_gpt2() {
    local run=$RUNS/dial-gpt2
    python "$ROOT/benchmarks/ioi.py" "$DATA/oracles/ioi-gpt2.json"
    knowstream build-passages --run "$run" --model $GPT2 --dataset "$DATA/known_1000.json" \
        --limit 500 --segments 3 --max-new-tokens 3 --conditions gold,fake,random
    knowstream circuit --run "$run"
    other_facts "$run" $GPT2 200
    knowstream circuit --run "$run-other" --found-in "$run"
    keep "$run" gpt2 circuit_curve.csv
    keep "$run-other" gpt2_other circuit_curve.csv
}

dial() {
    local run=$RUNS/dial-135m
    knowstream gates --run "$run" --find-share 0.6
    knowstream peers --run "$run" --text "$TEXT"
    knowstream peers --run "$run-other" --chosen-in "$run" --text "$TEXT"
    keep "$run" 135m peers_report.csv figures/peers_facts.png
    keep "$run-other" 135m peers_transfer.csv
    cp "$run"/dial_gates_*.json "$FIGURES"
}

fail() {
    echo "Error: $*" >&2
    exit 1
}

ROOT=$(cd "$(dirname "$0")/.." && pwd)
[[ -f ${1:-}/known_1000.json ]] || fail "Give the data's folder first. It has known_1000.json."
DATA=$(cd "$1" && pwd) FIGURES=$ROOT/figures PATH=$ROOT/.venv/bin:$PATH
NQ=$DATA/nq/nq-open-20_total_documents_gold_at_0.jsonl.gz
TRIVIAQA=$DATA/triviaqa/triviaqa-bm25-top10.json.gz
HOTPOTQA=$DATA/hotpotqa/hotpot_dev_distractor_ctxs.jsonl.gz
ORTU=$DATA/conflicts/ortu-gpt2.json.gz
TEXT=$DATA/wikipedia/psgs_sample.tsv.gz
for file in "$NQ" "$TRIVIAQA" "$HOTPOTQA" "$ORTU" "$TEXT"; do
    [[ -f $file ]] || echo "Warning: $file is missing, so the work stops at a part that needs it." >&2
done
shift
command -v knowstream >/dev/null || fail "knowstream is not installed. Run \`make install\` first."
for part; do
    [[ " ${PARTS[*]} " == *" $part "* ]] || fail "There is no part $part. Choose from ${PARTS[*]}."
done
mkdir -p "${RUNS:=$ROOT/runs/findings}"
RUNS=$(cd "$RUNS" && pwd)
if [[ -z ${FOREGROUND:-} ]]; then
    FOREGROUND=1 RUNS=$RUNS nohup "$ROOT/benchmarks/$(basename "$0")" "$DATA" "$@" \
        >>"$RUNS/log.txt" 2>&1 &
    echo "Running as process $!. Follow it with: tail -f $RUNS/log.txt"
    exit
fi
for part in ${*:-${PARTS[*]}}; do
    "$part"
    echo "Finished the part $part."
done
