"""Runs and watches single steps of the user's training."""
