name: pytest-memleak
description: Run the memory tests against the base branch's report, and comment on the pull request.

inputs:
  args:
    description: More arguments for pytest. They are split as a shell would, and never expanded.
    default: ""
  python:
    description: The Python that has the project's dependencies.
    default: python
  working-directory:
    description: The folder in which pytest runs.
    default: .
  name:
    description: It names the artifact and the comment, in place of the job's id.
    default: ""
  comment:
    description: Whether to comment on the pull request.
    default: "true"
  upload:
    description: Whether to keep the report as an artifact.
    default: "true"

outputs:
  report-dir:
    description: The folder that holds the report.
    value: ${{ steps.prepare.outputs.report-dir }}
  artifact-name:
    description: The name under which the report is kept, and the baseline is looked for.
    value: ${{ steps.prepare.outputs.artifact-name }}
  exit-code:
    description: The exit status of pytest.
    value: ${{ steps.test.outputs.exit-code }}

# Every value reaches a script through `env`, so the shell never reads one as code.
runs:
  using: composite
  steps:
    - name: Install pytest-memleak if it is missing
      shell: bash
      env:
        MEMLEAK_PYTHON: ${{ inputs.python }}
      run: exec "$MEMLEAK_PYTHON" "$GITHUB_ACTION_PATH/pytest_memleak/action/install.py"

    - name: Find the baseline
      id: prepare
      shell: bash
      env:
        MEMLEAK_PYTHON: ${{ inputs.python }}
        MEMLEAK_TOKEN: ${{ github.token }}
        MEMLEAK_NAME: ${{ inputs.name }}
        MEMLEAK_MATRIX: ${{ toJSON(matrix) }}
        MEMLEAK_COMMENT: ${{ inputs.comment }}
        MEMLEAK_UPLOAD: ${{ inputs.upload }}
      run: exec "$MEMLEAK_PYTHON" -m pytest_memleak.action prepare

    - name: Run the memory tests
      id: test
      shell: bash
      env:
        MEMLEAK_PYTHON: ${{ inputs.python }}
        MEMLEAK_FOLDER: ${{ steps.prepare.outputs.folder }}
        MEMLEAK_ARGS: ${{ inputs.args }}
        MEMLEAK_WORKING_DIRECTORY: ${{ inputs.working-directory }}
      run: exec "$MEMLEAK_PYTHON" -m pytest_memleak.action test

    - name: Keep the report
      id: upload
      if: ${{ !cancelled() && steps.prepare.outcome == 'success' && inputs.upload == 'true' }}
      continue-on-error: true
      uses: actions/upload-artifact@v6
      with:
        name: ${{ steps.prepare.outputs.artifact-name }}
        path: ${{ steps.prepare.outputs.report-dir }}
        if-no-files-found: ignore
        overwrite: true

    - name: Write the comment and the summary
      if: ${{ !cancelled() && steps.prepare.outcome == 'success' }}
      continue-on-error: true
      shell: bash
      env:
        MEMLEAK_PYTHON: ${{ inputs.python }}
        MEMLEAK_TOKEN: ${{ github.token }}
        MEMLEAK_NAME: ${{ inputs.name }}
        MEMLEAK_MATRIX: ${{ toJSON(matrix) }}
        MEMLEAK_COMMENT: ${{ inputs.comment }}
        MEMLEAK_FOLDER: ${{ steps.prepare.outputs.folder }}
        MEMLEAK_EXIT_CODE: ${{ steps.test.outputs.exit-code }}
        MEMLEAK_UPLOAD_OUTCOME: ${{ steps.upload.outcome }}
      run: exec "$MEMLEAK_PYTHON" -m pytest_memleak.action publish
