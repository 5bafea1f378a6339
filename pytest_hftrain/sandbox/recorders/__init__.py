"""Notes what the program loads, drops, is given and catches, and changes none of it."""
