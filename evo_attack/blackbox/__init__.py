"""Attacks that only ask the model."""
