"""The probes of the stage `model`."""
