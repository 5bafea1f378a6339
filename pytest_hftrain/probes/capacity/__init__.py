"""The probes of the stage `capacity`."""
