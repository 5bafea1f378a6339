"""The probes of the stage `evaluation`."""
