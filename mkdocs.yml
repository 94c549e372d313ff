site_name: cleanstop
site_description: Retries, temp files and dataset ingestion for async Python that stop when told and leave nothing behind.
strict: true
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: _hooks/
hooks: [docs/_hooks/links.py, docs/_hooks/reference.py]
watch: [src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site makes no request to another host
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}
extra_css: [style.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/_hooks/signatures.py]
            docstring_style: google
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            line_length: 80
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Manual:
      - Home: index.md  # docs/_hooks/links.py makes it of the README
      - tutorial.md
      - cancellation.md
      - retrying.md
      - guards.md
      - files.md
      - downloading.md
      - lists.md
      - pipelines.md
      - services.md
      - buckets.md
      - training-data.md
      - checkpoints.md
      - command-line.md
      - testing.md
      - migrating.md
      - limits.md
      - speed.md
      - project/CHANGELOG.md
  - Reference:  # docs/_hooks/reference.py makes these pages
      - cleanstop:
          - reference/retries.md
          - reference/guards.md
          - reference/concurrency.md
          - reference/temp-files.md
          - reference/transfers.md
          - reference/datasets.md
          - reference/errors.md
          - reference/types.md
      - Modules:
          - reference/sync.md
          - reference/fs.md
          - reference/fs.sync.md
          - reference/hub.md
          - reference/mds.md
          - reference/testing.md
      - cleanstop.integrations:
          - fsspec: reference/integrations.fsspec.md
          - httpx: reference/integrations.httpx.md
          - lightning: reference/integrations.lightning.md
          - otel: reference/integrations.otel.md
          - ray: reference/integrations.ray.md
          - ray_train: reference/integrations.ray_train.md
          - torch: reference/integrations.torch.md
      - Drop-in modules:
          - reference/compat.ray.md
          - reference/compat.streaming.md
  - Contributing:
      - project/CONTRIBUTING.md
      - contributing/architecture.md
      - contributing/behaviour.md
      - contributing/formats.md
      - contributing/benchmarks.md
