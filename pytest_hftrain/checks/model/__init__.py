"""What trains, and whether the loss reaches it."""
