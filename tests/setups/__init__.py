"""Real trainers, sound and faulty. Importing a module registers its setups with the harness."""

from setups import batches, evaluations, gradients, ranges, tasks  # noqa: F401
