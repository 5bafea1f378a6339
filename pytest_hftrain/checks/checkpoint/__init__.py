"""A save, brought forward into the first steps, and what can be done with it."""
