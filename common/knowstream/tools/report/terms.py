"""The terms of the page, each explained in a sentence. A section lists those that it uses."""

from __future__ import annotations

import re
from collections.abc import Iterable

TERMS = {
    # Conditions
    "condition": "Which passage the prompt holds. Each question is asked under several.",
    "closed_book": "The prompt has no passage.",
    "gold": "The passage holds the right answer.",
    "fake": "The passage states a false answer, usually in the place of the right one.",
    "hard": "The best search result that does not hold the answer.",
    "hard_minus": "A weaker search result without the answer: Wang et al.'s noisy passage.",
    "random": "An unrelated passage.",
    "retrieved": "The best search result, for a question that has no gold passage.",
    # Parts of the prompt
    "context": "The passage in the prompt.",
    "key": "The answer that the model takes from the passage, right or wrong, where it stands "
    "there. For a fact, it is the attribute.",
    "query": "The question, or the beginning of the fact that the model completes.",
    "answer_prompt": "The prompt's closing cue, such as \u201cAnswer:\u201d.",
    "subject": "What the question or fact is about: \u201cThe Eiffel Tower\u201d.",
    "attribute": "The word that completes a fact: \u201cParis\u201d.",
    "known facts": "Facts that the model completes correctly with no passage.",
    "other_context": "The passage's tokens outside the key.",
    "other_query": "The query's tokens outside the subject.",
    "first_subject": "The subject's first token.",
    "middle_subject": "The subject's tokens between its first and its last.",
    "last_subject": "The subject's last token.",
    "first_following": "The token after the subject.",
    "further": "The tokens after that one, up to the prompt's last.",
    "subject>last": "The attention that the prompt's last token pays to the subject.",
    "key>last": "The attention that the prompt's last token pays to the key.",
    # Answers
    "internal": "The internal answer is the one that the model gives with no passage.",
    "external": "The external answer is the model's own answer with the passage, right or wrong: "
    "the key.",
    "planted": "The planted answer is the one that the passage states: right under gold, and "
    "false under fake.",
    "flipped": "A response has flipped if silencing neurons changed its words.",
    "constrained": "The response is not in the passage, so the key is what the model says when it "
    "may only copy from the passage.",
    "overlap": "The key is the response's longest run of words that is also in the passage.",
    # Attention
    "flow": "The attention that one part of the prompt pays to an earlier one, summed over heads "
    "and tokens. The arrow points the way that information moves.",
    "kc": "The flow from the key to the rest of the passage.",
    "ck": "The flow from the rest of the passage to the key.",
    "kq": "The flow from the key to the question.",
    "ka": "The flow from the key to the prompt's closing cue.",
    "stage": "A quarter of the layers. Wang et al. name the four refinement, elicitation, "
    "expression and contestation.",
    "saliency": "Attention A times the gradient dL/dA of the answer's loss: how much the answer "
    "depends on that attention.",
    "contribution": "The length (L2 norm) of the vector that attention adds from one token to the "
    "prompt's last token.",
    "knockout": "Forbidding one part of the prompt to attend to another, in some layers.",
    "sweep": "Which layers are cut at a time: stages that begin at the given layers, or a window.",
    "ablation": "Setting a flow's attention to zero in one layer.",
    "d": "How much the answer's probability, p(target), falls when attention is cut.",
    "d_relative": "That fall as a share of the probability: d / p(target).",
    "control": "The same change, made to as many other tokens.",
    # States
    "residual": "A layer's whole output, which the next layer reads.",
    "mlp": "A layer's feed-forward block. Its output is added to the residual stream.",
    "logit lens": "Reads a layer's state as if it were the last, which gives every token a score.",
    "logit": "A token's score before the softmax. A higher one makes the token more likely.",
    "indirect effect": "How much of the answer's probability comes back when one state is "
    "restored, after noise was added to the subject.",
    "AIE": "The average indirect effect: how much of the answer's probability comes back when one "
    "state is restored, after noise was added to the subject.",
    "samples": "How many draws of noise are averaged.",
    "total effect": "How much the answer's probability falls when noise is added to the subject.",
    # Neurons and scores
    "KAPE": "Wang et al.'s score for finding neurons that fire only with a passage, or only "
    "without one.",
    "ik": "Internal-knowledge neurons, which fire mostly when there is no passage.",
    "ek": "External-knowledge neurons, which fire mostly when there is a passage.",
    "normal": "No neuron is silenced.",
    "no_ik": "The internal-knowledge neurons, which fire mostly without a passage, are held at 0.",
    "no_ek": "The external-knowledge neurons, which fire mostly with a passage, are held at 0.",
    "random_ik": "As many neurons as in no_ik are held at 0, but drawn at random.",
    "random_ek": "As many neurons as in no_ek are held at 0, but drawn at random.",
    "EM": "Exact match: the response is a right answer, and nothing else.",
    "CEM": "Cover exact match: the response contains a right answer.",
    "F1": "The overlap of words between the response and a right answer.",
    "perplexity": "How surprised the model is by an answer: the exponential of its loss per token.",
    "nats": "The unit of a natural logarithm. One nat is a factor of 2.7 in probability.",
}
PATTERNS = {term: re.compile(rf"\b{re.escape(term)}s?\b", re.IGNORECASE) for term in TERMS}


def terms_in(texts: Iterable[str]) -> dict[str, str]:
    """The terms that occur in these texts, with their meanings."""
    text = "\n".join(dict.fromkeys(texts))
    return {term: TERMS[term] for term, pattern in PATTERNS.items() if pattern.search(text)}
