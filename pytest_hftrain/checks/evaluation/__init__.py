"""The evaluation, brought forward into the first steps."""
