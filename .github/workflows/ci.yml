name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # The image brings nvcc. No GPU is needed.
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install --yes git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run
