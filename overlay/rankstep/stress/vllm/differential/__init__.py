"""Runs the same plans on stock and with the overlay, and takes stock as the oracle."""
