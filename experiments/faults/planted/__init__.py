"""Faults that are planted in the weights of trained encoders."""
