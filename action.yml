name: accuracy-kit
description: Hold a project's PyTorch trainings against their baselines, bit for bit.

inputs:
  profiles:
    description: Names or paths of profiles, separated by spaces. The default is every profile in ./profiles.
    default: ""
  arguments:
    description: Further arguments for `accuracy-kit run`, separated by spaces.
    default: --strict
  requirements:
    description: A pip requirements file with what the trainings need. Pin torch there.
    default: ""
  python-version:
    description: The Python to set up. Leave it empty to use the one that is active, with its torch.
    default: "3.12"
  torch-index:
    description: Where torch's builds come from. Leave it empty for pip's own choice, which on Linux is built for CUDA.
    default: https://download.pytorch.org/whl/cpu
  working-directory:
    description: The folder that has profiles/ and baselines/.
    default: .
  artifact:
    description: The name under which the records and junit.xml are uploaded. Leave it empty to upload nothing.
    default: accuracy-runs

runs:
  using: composite
  steps:
    - if: inputs.python-version != ''
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}

    # pip prefers 2.13.0+cpu to 2.13.0, so one install honours the project's pin and still takes the CPU build.
    - id: install
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        INDEX: ${{ inputs.torch-index }}
        REQUIREMENTS: ${{ inputs.requirements }}
      run: |
        python -m pip install ${INDEX:+--extra-index-url "$INDEX"} ${REQUIREMENTS:+--requirement "$REQUIREMENTS"} \
          "$GITHUB_ACTION_PATH"

    - id: check
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PROFILES: ${{ inputs.profiles }}
        ARGUMENTS: ${{ inputs.arguments }}
        ARTIFACT: ${{ inputs.artifact }}
      run: |
        set -o noglob
        status=0
        # shellcheck disable=SC2086 # each is a list of words
        python -P -m accuracy_kit run ${PROFILES:---all} --check --out runs/ci \
          --junit runs/ci/junit.xml --summary runs/ci/summary.md $ARGUMENTS || status=$?
        if [ -f runs/ci/summary.md ]; then
          cat runs/ci/summary.md >> "$GITHUB_STEP_SUMMARY"
        fi
        if [ "$status" != 0 ] && [ -n "$ARTIFACT" ]; then
          printf '\nThe commands above need these runs:\n\n    gh run download %q --name %q --dir runs/ci\n' \
            "$GITHUB_RUN_ID" "$ARTIFACT" >> "$GITHUB_STEP_SUMMARY"
        fi
        exit "$status"

    # The commands' output and command.json stay behind, since GitHub masks no secret in an artifact.
    - if: ${{ !cancelled() && inputs.artifact != '' }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: |
          ${{ inputs.working-directory }}/runs/ci/*/records.parquet
          ${{ inputs.working-directory }}/runs/ci/junit.xml
