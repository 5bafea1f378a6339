"""Reads the setup's splits: row by row through the collator, or whole from Arrow."""
