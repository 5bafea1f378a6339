"""The `Training` interface that checks and probes work on, and its backend for the Trainer."""
