site_name: highway_ext
site_dir: build/site
exclude_docs: "*.py*"
use_directory_urls: false  # So that the site opens from the disk, with no server.
theme:
  name: mkdocs
  highlightjs: false
  navigation_depth: 3
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # The sources are only read, so nothing has to be built.
            docstring_style: google
            extensions: [docs/examples_section.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false  # Some classes inherit their arguments from torch.
            filters: ["!^_", "!^extra_repr$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Guide:
      - guide/install.md
      - guide/rnn.md
      - guide/lstm.md
      - guide/checkpoints.md
      - guide/histogram.md
      - guide/quantize.md
      - guide/int8.md
      - guide/conv.md
      - guide/faults.md
      - guide/campaigns.md
      - guide/nvbitfi.md
      - guide/dlpack.md
      - guide/libtorch.md
      - guide/extensions.md
  - Reference:
      - reference/rnn.md
      - reference/lstm.md
      - reference/compat.md
      - reference/histogram.md
      - reference/quantize.md
      - reference/int8.md
      - reference/conv.md
      - reference/faults.md
      - reference/campaigns.md
      - reference/nvbitfi.md
      - reference/dlpack.md
      - reference/native.md
      - reference/libtorch.md
      - reference/stored.md
      - reference/install.md
      - reference/kernels.md
  - Performance: performance.md
  - Internals:
      - internals/architecture.md
      - internals/families.md
      - internals/extending.md
      - internals/stored.md
      - internals/testing.md
      - internals/glossary.md
