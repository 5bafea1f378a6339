"""What a target is: one for each row or token, a span, the next token, a pair, a rollout."""
