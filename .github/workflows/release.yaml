# Pushing a tag such as v0.1.0 publishes both images, the chart and the wheel.
name: release
on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-latest
    permissions:
      contents: write
      packages: write
    env:
      # A repository variable: a host and a path, such as registry.example.com/team.
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4

      - name: Check the settings
        run: |
          test -n "$REGISTRY" || { echo "Set the repository variable REGISTRY." >&2; exit 1; }
          version=$(sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
          test "$GITHUB_REF_NAME" = "v$version" || { echo "The tag must be v$version." >&2; exit 1; }

      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc

      - name: Build
        run: |
          make images
          pip wheel --no-deps --wheel-dir dist .
          # The published chart and manifest point at the published images.
          sed -i "s|^  registry: \"\"|  registry: $REGISTRY|" charts/stoker/values.yaml
          helm package charts/stoker --destination dist
          for file in crds/*.yaml deploy/stoker.yaml; do echo ---; cat "$file"; done |
            sed "s|registry.example.com|$REGISTRY|" >dist/stoker.yaml

      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"${PASSWORD:-$GH_TOKEN}"
          make push
          helm push dist/stoker-*.tgz "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file CHANGELOG.md
