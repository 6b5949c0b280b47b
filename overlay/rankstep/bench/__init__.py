"""Turns the samples of a benchmark run into figures, a table and a plot."""
