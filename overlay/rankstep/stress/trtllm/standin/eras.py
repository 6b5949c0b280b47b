"""The eras of upstream's autotuner that the stand-in imitates."""

ERAS = ("1.2", "may", "autumn", "latest")
MAY, AUTUMN, LATEST = 1, 2, 3
# `package.py` settles each `if ERA ...` as it copies a template, so that this value is never read.
ERA: int = LATEST
