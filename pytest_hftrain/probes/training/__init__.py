"""The probes of the stage `training`."""
