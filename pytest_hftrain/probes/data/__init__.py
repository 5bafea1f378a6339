"""The probes of the stage `data`."""
