"""What the collator and the loader make of the rows."""
