"""Turns a factory, script or notebook into the user's trainer."""
