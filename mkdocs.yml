site_name: mpicoll
site_description: PyTorch's functional collectives, for Python programs on MPI
use_directory_urls: false # so that the pages also work when opened as files
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /source/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
extra_css: [site/style.css]
extra:
  generator: false

hooks: [docs/site/hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Using mpicoll:
      - Tutorial:
          - tutorial/first-steps.md
          - tutorial/reductions.md
          - tutorial/gathers.md
          - tutorial/transposes.md
          - tutorial/halos.md
          - tutorial/ghosts.md
          - tutorial/particles.md
          - tutorial/boxes.md
          - tutorial/stencil.md
          - tutorial/speed.md
      - Recipes:
          - recipes/hdf5.md
          - recipes/notebooks.md
          - recipes/slurm.md
          - recipes/testing.md
      - Guides:
          - migrating.md
          - gpu.md
          - pytorch.md
          - performance.md
          - troubleshooting.md
  - Reference:
      - api.md
      - reference/traps.md
      - Functions and classes:
          - reference/reductions.md
          - reference/movement.md
          - reference/grids.md
          - reference/objects.md
          - reference/results.md
          - reference/groups.md
          - reference/time-loops.md
          - reference/devices.md
      - In detail:
          - configuration.md
          - reference/commands.md
          - reference/failures.md
          - reference/clusters.md
          - reference/pytorch.md
          - CHANGELOG.md
  - For contributors:
      - CONTRIBUTING.md
      - architecture.md
      - testing.md
      - benchmark.md
