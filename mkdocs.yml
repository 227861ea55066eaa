site_name: jaxreplay
site_description: Experience replay for reinforcement learning in JAX, with a Flax DQN

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.sections
    - navigation.footer
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark colours }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light colours }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - tables
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            line_length: 88
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false

watch: [jaxreplay]

nav:
  - Overview: index.md
  - The buffer:
      - buffer.md
      - priorities.md
      - episodes.md
      - frames.md
      - items.md
      - sequences.md
      - hindsight.md
      - draws.md
      - samplers.md
      - offline.md
      - reshaping.md
      - checkpoints.md
      - plots.md
  - Learning:
      - dqn.md
      - extending.md
      - training.md
      - environments.md
      - examples.md
      - results.md
  - Speed:
      - jit.md
      - host.md
      - scaling.md
      - performance.md
  - Reference:
      - reference.md
      - api.md
      - migrating.md
      - architecture.md
      - backend.md
      - changelog.md
