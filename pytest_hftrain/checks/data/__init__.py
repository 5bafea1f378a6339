"""Every row of every split."""
