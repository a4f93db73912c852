"""Where mutations come from."""
