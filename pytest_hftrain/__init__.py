"""Turn a Hugging Face training setup into a pytest suite."""
