"""Starts and watches torchrun."""
