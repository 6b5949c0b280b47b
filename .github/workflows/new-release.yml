name: new vLLM release

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  take:
    runs-on: ubuntu-22.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # It fails whenever there is something to read, which notifies the maintainers.
      - run: python3 ci/take_release.py | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash
      - if: always()
        run: git add --all && git diff --cached >"$RUNNER_TEMP/new-release.diff"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: new-release
          path: |
            ${{ runner.temp }}/new-release.diff
            rankstep-runs/**/run.json
            rankstep-runs/**/vllm.log
