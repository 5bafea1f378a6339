"""The private and version-dependent names of other libraries. No other package uses any."""
