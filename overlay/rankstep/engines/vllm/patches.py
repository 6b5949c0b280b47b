"""How vLLM names its releases, and what it asks of a pull request."""

from rankstep.patchset.project import Project

PROJECT = Project(
    title="vLLM",
    version_file="_version.py",
    series_for_each_release=True,
    measured_on="vLLM {base}'s own client, coordinator, engines and executor with a CPU worker "
    "over gloo. It has not run on GPUs or NCCL.",
    stress_options="",
    template="### Motivation\n\n{why}\n\n### Modifications\n\n{what}\n\n### Result\n\n{result}\n\n"
    "### Pull Request Checklist\n\n{checklist}\n- [ ] I went through the template's list.\n",
)
