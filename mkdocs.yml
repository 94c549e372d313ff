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
  - Home:
      - Introduction: index.md
      - Overview and limits: project/README.md
      - project/CHANGELOG.md
  - Tutorial: tutorial.md
  - How-to:
      - Retry and guard calls: [retrying.md, transient.md, guards.md, rate-limits.md, bulk.md, integrations.md]
      - Write files: [temp-files.md, file-operations.md, windows.md]
      - Download: [ingestion.md, choosing-files.md, manifests.md, archives.md, pipelines.md, cache.md, services.md]
      - Connect to a source or a store: [http.md, cloud.md, hub.md, other-schemes.md, uploading.md]
      - Train models: [prefetching.md, checkpoints.md, torch-distributed.md, lightning.md, clusters.md, mds.md]
      - Test and migrate: [testing.md, migrating.md, compat.md]
  - Explanation:
      - cancellation.md
      - performance.md
      - speed.md
      - contributing/benchmarks.md
      - architecture.md
      - project/CONTRIBUTING.md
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
      - Command line: [command-line.md]
