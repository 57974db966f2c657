# Copy to .github/workflows/memory.yml. Pushes to main record a baseline in the Actions cache,
# which pull requests can read. Until there is one, only the budgets are enforced. Main's reports
# are kept on the branch memleak-reports, and their history is published on GitHub Pages.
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
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements-test.txt # with pytest-memleak in it
      - if: github.event_name == 'pull_request'
        uses: actions/cache/restore@v5
        with:
          path: memleak-main.json
          key: memleak-${{ github.event.pull_request.base.sha }}
          restore-keys: memleak-
      - name: Test
        run: |
          if [ -f memleak-main.json ]; then
            pytest --memleak-report --memleak-baseline=memleak-main.json
          else
            pytest --memleak-report --memleak-json=memleak-main.json
          fi
      - if: github.event_name == 'push'
        uses: actions/cache/save@v5
        with:
          path: memleak-main.json
          key: memleak-${{ github.sha }}
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: memleak-report
          path: memleak-report

  history:
    needs: memory
    if: ${{ !cancelled() && github.event_name == 'push' }}
    runs-on: ubuntu-latest
    concurrency: { group: memleak-history, queue: max } # or only the last waiting commit is kept
    environment: github-pages
    permissions: { contents: write, pages: write, id-token: write }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements-test.txt
      - uses: actions/download-artifact@v7
        with:
          name: memleak-report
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
