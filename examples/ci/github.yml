# Copy to .github/workflows/memory.yml. Pushes to main record a baseline in the Actions cache,
# which pull requests can read. Until there is one, only the budgets are enforced.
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
