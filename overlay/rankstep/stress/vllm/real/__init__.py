"""Stress on servers with their own workers and model: launched here, or already running."""
