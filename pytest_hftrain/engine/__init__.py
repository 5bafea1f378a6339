"""The catalog of checks, and the verdicts that follow from their findings."""
