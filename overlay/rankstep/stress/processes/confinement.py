"""Keeps a cluster's processes off the network, and from outliving the harness. Linux only."""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import socket
import struct
from pathlib import Path

_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1

_libc = ctypes.CDLL(None, use_errno=True)


def enter_private_network() -> bool:
    """Move to a network namespace that holds only loopback, where the system allows one."""
    if _libc.unshare(_CLONE_NEWNET) != 0:
        if not _succeeds_in_a_child():
            return False
        _enter_as_unprivileged_user()
    _raise_loopback()
    return True


def die_with_parent() -> None:
    """A hung engine ignores the loss of its parent, so have the kernel end it."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)


def end_with_parent() -> None:
    """For a launcher, which has to be given the chance to end what it started elsewhere."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs. A container's init may never reap them."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def _enter_as_unprivileged_user() -> None:
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "unshare")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _succeeds_in_a_child() -> bool:
    # Some systems grant the namespace but no rights in it, and there is no way back out.
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        _enter_as_unprivileged_user()
        _raise_loopback()
        status = 0
    finally:
        os._exit(status)


def _raise_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
