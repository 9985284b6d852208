site_name: resilient_infer
site_dir: build/site
use_directory_urls: false # so that the site can be read from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/

theme:
  name: readthedocs
  navigation_depth: 2

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy # that of the methods which are inherited from tritonclient
            extensions: [griffe_sphinx] # reads the `#:` comments of fields
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            preload_modules: [tritonclient] # the drop-ins import * from it
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Guides:
      - quickstart.md
      - migration.md
      - from-kserve.md
      - online-services.md
      - batch-jobs.md
      - llm.md
      - kubernetes.md
      - testing.md
      - production.md
      - troubleshooting.md
  - Reference:
      - native.md
      - map.md
      - differences.md
      - httpx.md
      - openai.md
      - targets.md
      - policy.md
      - failures.md
      - server-errors.md
      - state.md
      - observability.md
      - commands.md
      - fake-fleet.md
      - guarantees.md
      - api.md
  - How it works:
      - how-it-works.md
      - hedging.md
      - performance.md
      - measurements.md
      - architecture.md
