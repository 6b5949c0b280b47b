"""What the scenarios of all autotuners share: ranks that run scripted warm-ups."""
