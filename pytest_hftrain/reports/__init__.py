"""Verdicts, written for people and for programs."""
