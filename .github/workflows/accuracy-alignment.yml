name: Accuracy alignment

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  align:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - name: Install the pinned versions
        run: python3 bootstrap.py
      - name: Run every profile against its baseline
        shell: bash # with pipefail, so that tee cannot hide a red result
        env:
          RUNS: runs/alignment
        run: .ci/align | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Upload the runs for blessing
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: runs
          path: |
            runs/alignment/*/records.parquet
            runs/alignment/*/logs
      - name: Say how to accept an intended change
        if: ${{ failure() }}
        run: |
          cat >> "$GITHUB_STEP_SUMMARY" <<TEXT
          If the change of arithmetic is intended:

              gh run download $GITHUB_RUN_ID --name runs --dir runs/ci
              accuracy-kit bless runs/ci --reason "..."
          TEXT
