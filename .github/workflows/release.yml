# A tag such as v0.1.0 makes a draft release. Started by hand on a branch, it builds the same files and releases nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUST_VERSION: "1.95"

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.check.outputs.version }}
    steps:
      - uses: actions/checkout@v5
      - id: check
        name: Check that every file and the tag have one version
        env:
          TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}
        run: |
          version=$(packaging/version ${TAG:+"$TAG"})
          echo "version=$version" >>"$GITHUB_OUTPUT"

  wheels:
    needs: version
    strategy:
      fail-fast: false
      matrix:
        # Linux builds in a container with glibc 2.28, so that the binary also runs on older systems.
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04, container: quay.io/pypa/manylinux_2_28_x86_64 }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm, container: quay.io/pypa/manylinux_2_28_aarch64 }
          - { name: macos-x86_64, runner: macos-15-intel, container: "" }
          - { name: macos-arm64, runner: macos-15, container: "" }
    name: wheels (${{ matrix.name }})
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    steps:
      - uses: actions/checkout@v5
      - if: runner.os == 'Linux'
        name: Install Perl, and choose Python
        run: |
          dnf install --assumeyes perl-core
          echo /opt/python/cp311-cp311/bin >>"$GITHUB_PATH"
      - if: runner.os == 'macOS'
        uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: dtolnay/rust-toolchain@master
        with:
          toolchain: ${{ env.RUST_VERSION }}
      - name: Build the wheels and the archive
        run: |
          packaging/wheels --compatibility pypi --auditwheel check
          packaging/archive dist/lakerun_server-*.whl
      - name: Install the wheels, write a table, and read it with PyIceberg
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install dist/*.whl pyiceberg
          cd "$RUNNER_TEMP"
          venv/bin/python "$GITHUB_WORKSPACE/packaging/smoke.py"
      - if: matrix.name != 'linux-x86_64'
        name: Keep one copy of the pure wheel
        run: rm dist/lakerun-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist/*
          if-no-files-found: error

  image:
    needs: version
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: amd64, runner: ubuntu-24.04 }
          - { arch: arm64, runner: ubuntu-24.04-arm }
    name: image (${{ matrix.arch }})
    runs-on: ${{ matrix.runner }}
    env:
      VERSION: ${{ needs.version.outputs.version }}
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
      - name: Build the image, and write a table with it
        run: |
          docker build --tag "lakerun:$VERSION" .
          docker run --rm --volume "$PWD/examples:/examples:ro" "lakerun:$VERSION" write db.orders /examples/orders.csv
          mkdir dist
          docker save "lakerun:$VERSION" | gzip >"dist/lakerun-image-$VERSION-$ARCH.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.arch }}
          path: dist/*
          if-no-files-found: error

  chart:
    needs: version
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - name: Package the chart
        run: helm package deploy/helm/lakerun --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: chart
          path: dist/*
          if-no-files-found: error

  release:
    needs: [wheels, image, chart]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Write the checksums
        run: |
          cd dist
          sha256sum lakerun* >SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: checksums
          path: dist/SHA256SUMS
      - if: github.ref_type == 'tag'
        name: Make a draft release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/*
