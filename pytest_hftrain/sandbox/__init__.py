"""The surroundings in which the user's program runs."""
