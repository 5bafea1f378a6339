"""Small models that stand in for large ones, and large ones without values."""
