"""The values in the papers' tables that the claims and figures are about."""

FLOWS = {  # source, destination
    "kc": ("key", "context"),
    "ck": ("context", "key"),
    "kq": ("key", "query"),
    "ka": ("key", "answer_prompt"),
}
COMPONENTS = ("residual", "mlp", "attention")
ROLES = ("first_subject", "middle_subject", "last_subject", "first_following", "further", "last")
# The settings of causal tracing that the papers used.
USUAL = {"samples": 10, "noise": "3 sigma", "corrupt_context": False, "seed": 1}
SUBJECT_CORRUPTED = {"corrupted": "subject", "control": False}
