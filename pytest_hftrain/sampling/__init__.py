"""Chooses, crops and decodes the rows that probes run."""
