name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ matrix.target == 'test-long' && 180 || 90 }}
    strategy:
      fail-fast: false
      matrix:
        target: [test-fast, test-training, test-slurm, test-cluster-shared, test-cluster-exclusive, test-long, test-te]
    env:
      KUBETRON_DRIVER: kind
      KUBETRON_CONTROLLERS: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for nine nodes, each with a copy of the trainer image
        if: startsWith(matrix.target, 'test-cluster') || matrix.target == 'test-long'
        run: |
          sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache
          sudo sysctl fs.inotify.max_user_instances=1024 fs.inotify.max_user_watches=524288
      # Slurm's daemons need root, and its tests are skipped without.
      - run: ${{ matrix.target == 'test-slurm' && 'sudo --preserve-env' || '' }} make ${{ matrix.target }}
