"""From the ranks' records to a verdict."""
