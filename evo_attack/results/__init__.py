"""What each kind of run found, and how it shows itself."""
