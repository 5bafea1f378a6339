"""Lets a setup that is written for GPUs run in one process on a CPU."""
