"""Cases and what they are made of: texts, answers, passages, prompts, spans and keys."""
