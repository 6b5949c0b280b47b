"""The stress harness. Scenarios write a history; the checker judges it from the file alone."""
