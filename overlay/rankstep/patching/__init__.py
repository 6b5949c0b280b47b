"""How a fix is described, judged, applied and recorded. Knows no particular fix."""
