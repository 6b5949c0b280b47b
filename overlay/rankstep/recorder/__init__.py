"""What each rank writes about itself under `RANKSTEP_DIR`."""
