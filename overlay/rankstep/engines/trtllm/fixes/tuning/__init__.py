"""How the ranks of a pipeline stage tune together. The fixes beside it are the wrappers."""
