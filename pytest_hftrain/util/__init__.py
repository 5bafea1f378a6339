"""Small tools that know nothing of checks."""
