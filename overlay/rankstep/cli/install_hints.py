"""The hint that `doctor` shares with the harness."""

from rankstep.stress.install_hints import install_command as install_command
