"""The probes of the stage `ranks`."""
