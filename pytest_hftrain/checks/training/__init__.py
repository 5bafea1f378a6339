"""The first steps, and what they say of the whole run."""
