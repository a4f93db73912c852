"""Images that mean nothing to a person, and that a model is sure of."""
