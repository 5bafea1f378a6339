"""The probes of the stage `checkpoint`."""
