# The manual's site. `make docs` gathers the pages in build/manual and builds it.
site_name: halfstep
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow
extra_css:
  - site.css

plugins:
  - search:
      # Splits at dots too, so that "AdamW" finds halfstep.AdamW.
      separator: '[\s\-,:=\[\]()"/]+|\.(?!\d)'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # As on GitHub.

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Guides:
      - docs/guides/loop.md
      - docs/guides/trainers.md
      - docs/guides/many-gpus.md
      - docs/guides/larger-model.md
      - docs/guides/muon.md
      - docs/guides/averages.md
      - docs/guides/checkpoints.md
      - docs/guides/troubleshooting.md
      - docs/guides/migrating.md
  - Figures: docs/figures.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/gradients.md
      - docs/reference/numerics.md
      - docs/reference/state-dicts.md
      - docs/reference/wrap.md
      - docs/reference/trainers.md
      - docs/reference/frameworks.md
      - docs/reference/migrating.md
      - docs/reference/zero.md
      - docs/reference/parallel.md
      - docs/reference/gpu.md
      - docs/reference/install.md
      - docs/reference/offload.md
      - docs/reference/low-precision.md
      - docs/reference/muon.md
      - docs/reference/averages.md
      - docs/reference/checkpoints.md
      - docs/reference/format.md
      - docs/reference/health.md
      - docs/reference/helpers.md
      - docs/reference/cli.md
      - docs/reference/cpp.md
  - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md
  - Architecture: docs/architecture.md
