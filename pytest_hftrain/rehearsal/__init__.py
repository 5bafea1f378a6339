"""One short run of the user's training that many checks read, and what watches it."""
