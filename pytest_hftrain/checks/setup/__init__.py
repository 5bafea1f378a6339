"""The trainer, its weights and its tokenizer."""
