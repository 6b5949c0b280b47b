"""`rankstep report`."""

SUMMARY = ""


def configure(parser):
    pass
