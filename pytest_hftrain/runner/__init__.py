"""Runs the checks of one setup, in a worker process or in this one."""
