"""The generation loop and the operators that run on it."""
