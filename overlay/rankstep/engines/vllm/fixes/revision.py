"""The revision of the protocol between ranks and front ends. Only equal revisions work together.

A test fails when the code in this folder no longer has the fingerprint below. Raise the revision
too, unless a process with the old code and one with the new can safely share a group.
"""

REVISION, FINGERPRINT = 2, "8b3900cd5f3975f5"
