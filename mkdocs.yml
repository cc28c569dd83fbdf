site_name: stepwire
# Plain files and an embedded index let the site work from a folder, with no web server.
use_directory_urls: false
plugins: [search, offline]
hooks: [ci/site_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /source/

nav:
  - Overview: index.md
  - Start:
      - start/concepts.md
      - start/install.md
      - start/tutorial.md
  - Guides:
      - guides/pytorch.md
      - guides/keras.md
      - guides/spark.md
      - guides/library.md
      - guides/stores.md
      - guides/checkpoints.md
      - guides/recovery.md
      - guides/exports.md
      - guides/serving.md
      - guides/deployment.md
      - guides/operating.md
      - guides/alternatives.md
  - Reference:
      - reference/python.md
      - reference/commands.md
      - reference/tables.md
      - reference/sessions.md
      - reference/modes.md
      - reference/pytorch.md
      - reference/server.md
      - reference/transports.md
      - reference/rdma.md
      - reference/guarantees.md
      - reference/limits.md
      - reference/troubleshooting.md
      - reference/performance.md
      - Changelog: source/CHANGELOG.md
  - Internals:
      - internals/architecture.md
      - internals/protocol.md
      - internals/formats.md
      - internals/development.md
      - internals/hardening.md
