name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.15
            3.14
      # The weekly run shows whether a new release of JAX has broken anything.
      - run: .ci/run ${{ github.event_name == 'schedule' && 'newest_slow newest' || '' }}
