"""Keeps the program from changing the user's files, the Hub and trackers."""
