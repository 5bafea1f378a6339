"""The setup under test: its training, the facts found about it, and its rewinding."""
