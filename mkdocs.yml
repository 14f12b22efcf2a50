site_name: jaxgap
site_description: Gap losses, inverse optimal transport and worst-case expectations in JAX
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    primary: teal
nav:
  - Getting started: index.md
  - Learning from decisions:
      - Learning a cost: learning.md
      - Flows and noisy data: flows.md
      - Gap curves and the explorer: gap-curve.md
      - Routes, knapsacks and other decisions: decisions.md
      - Any forward problem: forward-problems.md
      - Fenchel-Young losses: fenchel-young.md
  - Robust decisions:
      - Ambiguity sets: ambiguity.md
      - Robust training: robust-training.md
  - Your own costs, observations and sets: extending.md
  - Solvers:
      - Assignment: assignment.md
      - Transport: transport.md
      - Unmatched rows and columns: unmatched.md
      - Sparse costs: sparse.md
      - Devices and sharding: devices.md
  - Reference:
      - Input, errors and derivatives: errors.md
      - API: api.md
      - Benchmarks: benchmarks.md
      - Moving from other libraries: moving.md
      - Architecture: architecture.md
      - Contributing: contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.superfences
  - admonition
  - tables
  - toc:
      permalink: true
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
validation:
  anchors: warn
  omitted_files: warn
