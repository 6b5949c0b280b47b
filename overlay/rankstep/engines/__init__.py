"""One folder for each engine. None imports another, and each is loaded only with its engine."""
