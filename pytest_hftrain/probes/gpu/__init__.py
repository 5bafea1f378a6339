"""The probes of the stage `gpu`."""
