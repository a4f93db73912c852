"""The only door from a search to the model, and what the model's answers mean."""
