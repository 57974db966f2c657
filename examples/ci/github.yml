# Copy to .github/workflows/memory.yml. A push to main keeps a report, and a pull request is
# compared with it and gets a comment. Until there is one, only the budgets are enforced.
name: memory
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  memory:
    runs-on: ubuntu-latest
    permissions: { contents: read, actions: read, pull-requests: write }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements-test.txt
      - uses: OWNER/pytest-memleak@REF

  # This job is optional, and runs only if the repository's variable MEMLEAK_PAGES is true. It keeps
  # main's reports on the branch memleak-reports, and replaces the Pages site with their history.
  history:
    needs: memory
    if: ${{ !cancelled() && github.event_name == 'push' && vars.MEMLEAK_PAGES == 'true' }}
    runs-on: ubuntu-latest
    concurrency: { group: memleak-history, queue: max } # or only the last waiting commit is kept
    environment: github-pages
    permissions: { contents: write, pages: write, id-token: write }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements-test.txt # with pytest-memleak in it
      - uses: actions/download-artifact@v7
        with:
          name: memleak-memory # the action's artifact, which is named for the job above
          path: memleak-report
      - name: Keep the report
        run: |
          if git fetch -q origin memleak-reports:memleak-reports; then
            git worktree add reports memleak-reports
          else
            git worktree add --orphan -b memleak-reports reports
          fi
          cp memleak-report/report.json "reports/$GITHUB_SHA-$GITHUB_RUN_ATTEMPT.json"
          git -C reports add .
          git -C reports -c user.name=github-actions -c user.email= commit -qm "Report of $GITHUB_SHA"
          git push -q origin memleak-reports
      - run: pytest-memleak history reports --dir memleak-history
      - uses: actions/upload-pages-artifact@v5
        with:
          path: memleak-history
      - uses: actions/deploy-pages@v5
