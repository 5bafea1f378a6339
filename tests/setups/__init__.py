"""Real trainers, sound and faulty. Importing a module registers its setups with the harness."""

from setups import batches, collators, evaluations, gradients, preferences, ranges, rows, tasks  # noqa: F401
