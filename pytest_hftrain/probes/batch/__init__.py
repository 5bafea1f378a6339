"""The probes of the stage `batch`."""
