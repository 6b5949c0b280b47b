"""The vote by which the ranks of an autotuner stay out of each other's way. It names no engine."""
