"""Cases and what they are made of: conditions, prompts, spans and keys."""
