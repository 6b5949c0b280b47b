"""What a stored run looks like: a page, JUnit XML and a trace."""
