# Pushing a tag vX.Y.Z builds and tests both architectures, and drafts a release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The upgrade check builds the last release from its commit.
          fetch-depth: 0
      - name: Check that the tag is the version
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: sudo CI=true make release test-release test-upgrade
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/

  draft:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: built
      - name: Gather the files
        run: |
          mkdir dist
          for directory in built/*; do cp "$directory"/* dist/; done
          helm package deploy/helm/warpproxy --destination dist
          (cd dist && sha256sum -- * >../SHA256SUMS)
          awk '/^## / { section++; next } section == 1' CHANGELOG.md >notes.md
      - run: gh release create "$GITHUB_REF_NAME" --draft --notes-file notes.md dist/* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
