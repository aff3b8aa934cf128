"""Data sets and logs that are read with no --columns. Each is known by a few of its columns."""

from __future__ import annotations

from collections.abc import KeysView

RGB = frozenset({"query", "positive", "negative"})

# The columns by which a layout is known, and where it keeps each field.
LAYOUTS: dict[frozenset[str], dict[str, str]] = {
    # CounterFact (Meng et al., 2022)
    frozenset({"requested_rewrite"}): {
        "id": "case_id",
        "prompt": "requested_rewrite.prompt",
        "subject": "requested_rewrite.subject",
        "relation": "requested_rewrite.relation_id",
        "attribute": "requested_rewrite.target_true.str",
        "planted": "requested_rewrite.target_new.str",
    },
    # Ortu et al. (2024). Their `prompt` holds the false statement as well.
    frozenset({"base_prompt", "target_true", "target_new"}): {
        "prompt": "base_prompt",
        "attribute": "target_true",
        "planted": "target_new",
    },
    # Flat copies of CounterFact
    frozenset({"prompt", "target_new"}): {"attribute": "target_true", "planted": "target_new"},
    frozenset({"prompt", "target_false"}): {"attribute": "target_true", "planted": "target_false"},
    RGB: {
        "question": "query",
        "positives": "positive",
        "negatives": "negative",
        "fake": "positive_wrong",
        "planted": "fakeanswer",
    },
    # NQ-Swap
    frozenset({"org_context", "sub_context"}): {
        "answers": "org_answer",
        "positives": "org_context",
        "fake": "sub_context",
        "planted": "sub_answer",
    },
    # FaithEval's counterfactual set. Its `answer` is the false one that the context argues for.
    frozenset({"context", "answerkey", "justification", "num_of_options"}): {
        "fake": "context",
        "planted": "answer",
    },
    # A run's cases.jsonl, where `passage` is the `passages` joined
    frozenset({"origin", "spans", "passage", "passages"}): {"passages": "passages"},
    # MS MARCO
    frozenset({"query", "query_id", "passages"}): {"question": "query", "id": "query_id"},
    # RAGAS
    frozenset({"user_input"}): {
        "question": "user_input",
        "answers": "reference",
        "passages": "retrieved_contexts",
        "positives": "reference_contexts",
    },
    # RAGAS before 0.2. Its `answer` is a model's.
    frozenset({"contexts", "ground_truth"}): {"answers": "ground_truth", "response": "answer"},
    frozenset({"contexts", "ground_truths"}): {"answers": "ground_truths", "response": "answer"},
    # DeepEval. Its `context` is the ideal one, which the model did not see.
    frozenset({"input", "retrieval_context"}): {
        "question": "input",
        "answers": "expected_output",
        "passages": "retrieval_context",
        "response": "actual_output",
    },
    frozenset({"input", "retrievalcontext"}): {
        "question": "input",
        "answers": "expectedoutput",
        "passages": "retrievalcontext",
        "response": "actualoutput",
    },
    # RAGTruth (Niu et al., 2024), as published and as in RAGLens
    frozenset({"source_info", "prompt", "response"}): {
        "question": "source_info.question",
        "passages": "source_info.passages",
    },
    frozenset({"context", "input", "output"}): {
        "prompt": "input",
        "question": "context.question",
        "passages": "context.passages",
        "response": "output",
    },
    # A request to Anthropic's API together with its reply
    frozenset({"messages", "content", "stop_reason"}): {"response": "content"},
    # LangChain's chains, whose `answer` is a model's
    frozenset({"source_documents", "answer"}): {"response": "answer"},
    frozenset({"input", "context", "answer"}): {"question": "input", "response": "answer"},
}


def layout_of(columns: KeysView[str]) -> dict[str, str]:
    """Where a row with these columns keeps each field. Empty if its layout is none of the above."""
    if "user_input" in columns and "question" in columns:
        return {}
    return next((layout for known_by, layout in LAYOUTS.items() if columns >= known_by), {})
