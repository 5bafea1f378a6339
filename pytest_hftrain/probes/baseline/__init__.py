"""The probes of the stage `baseline`."""
