"""The GitHub Action. These are the steps of `action.yml`, and their modules.

1. `install` installs this package if the user's Python lacks it.
2. `baseline` downloads the base branch's report into a new folder, which the later steps share.
3. `pytest_run` runs the tests. This step is given no token, and it alone decides the outcome.
4. GitHub's own action uploads the report.
5. `summary` words the result for the step summary, and `comment` puts it on the pull request.

`job` reads what the runner says of the job, `runner` writes to the runner, and `client` calls
GitHub's REST API.
"""
