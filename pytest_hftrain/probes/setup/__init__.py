"""The probes of the stage `setup`."""
