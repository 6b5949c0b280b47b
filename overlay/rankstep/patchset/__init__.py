"""The plain diffs: reading them, finding them in a tree, applying them and staging them."""
