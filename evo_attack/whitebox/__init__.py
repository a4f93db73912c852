"""Attacks and training that use the model's gradients."""
