"""Builds the user's trainer where it can do no harm, and keeps it as it was built."""
