"""Only keeps a released import path."""

from rankstep.released import moved_from

__getattr__ = moved_from(__name__)
