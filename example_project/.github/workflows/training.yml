name: Training checks

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # Where pip gets the plugin: git+ and the address that you cloned it from.
  HFTRAIN: ${{ vars.HFTRAIN_SOURCE }}

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      # Anyone who can open a pull request can read this cache: drop it if your models are private.
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: hub-${{ hashFiles('requirements.txt', 'pyproject.toml') }}
          restore-keys: hub-
      # The usual build of torch brings gigabytes of CUDA libraries.
      - run: pip install torch --constraint requirements.txt --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -r requirements.txt "${HFTRAIN:?set the repository variable HFTRAIN_SOURCE}"
      - run: pytest --hftrain-markdown="$GITHUB_STEP_SUMMARY" --hftrain-html=hftrain.html
        env:
          # For gated and private models. It is empty without the secret, and for a fork.
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: hftrain
          path: hftrain.html

  # It runs once the repository variable HFTRAIN_GPU_RUNNER holds the label of such a runner.
  # That machine keeps the caches of pip and the Hub on its own disk.
  cuda:
    # Never for a pull request: a fork's code must not run on your own machine.
    if: vars.HFTRAIN_GPU_RUNNER && github.event_name != 'pull_request'
    runs-on: ${{ vars.HFTRAIN_GPU_RUNNER }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt "${HFTRAIN:?set the repository variable HFTRAIN_SOURCE}"
      - run: pytest --hftrain-require-gpu --hftrain-markdown="$GITHUB_STEP_SUMMARY"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
