"""From files and arrays to uint8 tensors, and back."""
