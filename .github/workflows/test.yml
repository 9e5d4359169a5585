name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04] # macos-15 is Apple silicon
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y wrk
      - if: runner.os == 'macOS'
        run: brew install wrk
      - name: Lint
        if: runner.os == 'Linux' && matrix.python == '3.11'
        run: |
          uv run --group dev ruff check
          uv run --group dev ruff format --check
          uv run --group dev mypy
          uv run --group dev lint-imports
      - run: uv run --group dev pytest -n auto
        env:
          TEST_RAY_JOIN: "1"

  image:
    strategy:
      fail-fast: false
      matrix:
        backend: [cpu, cuda]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker build -t opmill --build-arg BACKEND=${{ matrix.backend }} .
      - name: Serve a model
        if: matrix.backend == 'cpu'
        timeout-minutes: 5
        run: |
          docker run -d --name opmill --read-only --tmpfs /tmp -e OPMILL_API_KEY=key \
            -p 127.0.0.1:8000:8000 opmill
          until [ "$(docker inspect -f '{{.State.Health.Status}}' opmill)" = healthy ]; do sleep 1; done
          call() { curl -fsS -H "Authorization: Bearer key" "127.0.0.1:8000$1" "${@:2}"; }
          call /docs/example.onnx -o example.onnx
          call /v1/models/example -T example.onnx
          call /v1/device | grep openblas
          docker stop opmill
          [ "$(docker inspect -f '{{.State.ExitCode}}' opmill)" = 0 ]
      - if: failure()
        run: docker logs opmill
