site_name: rlx
site_description: Reinforcement learning in JAX and Flax, from value iteration to language models
use_directory_urls: false  # So that the built pages open from a disk, with no server.
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, BUILD.md, CONTRIBUTING.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The pages fetch nothing from a network.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [docs/style.css]

markdown_extensions:
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false}
            extensions: [docs/griffe_doctests.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true

# Paths are relative to the repository, whose layout the hook gives to the site.
nav:
  - Home: README.md
  - Getting started:
      - BUILD.md
      - docs/first-run.md
      - docs/own-data.md
      - docs/own-method.md
      - docs/own-loop.md
      - docs/first-sweep.md
      - docs/paper-figure.md
      - docs/collapse.md
  - Methods:
      - docs/tour.md
      - docs/methods.md
      - docs/off-policy.md
      - docs/distillation.md
      - docs/preferences.md
      - docs/control.md
      - docs/control-gymnasium.md
      - docs/control-tabular.md
      - docs/control-offline.md
      - docs/control-rewards.md
  - What to train on:
      - docs/tasks.md
      - docs/data.md
      - docs/chats.md
      - docs/rewards.md
      - docs/code.md
      - docs/episodes.md
      - docs/tools.md
      - docs/labelling.md
      - docs/models.md
      - docs/experts.md
      - docs/porting.md
  - Experiments:
      - docs/run-folder.md
      - docs/watching.md
      - docs/metrics.md
      - docs/sweeps.md
      - docs/statistics.md
      - docs/view.md
      - docs/plots.md
      - docs/tracking.md
      - docs/scaling.md
      - docs/memory.md
      - docs/sharing.md
  - Results:
      - docs/figures.md
      - docs/performance.md
  - Reference:
      - docs/commands.md
      - docs/api.md
      - docs/glossary.md
      - docs/trl.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
not_in_nav: |
  *.py.md
  *.sh.md
  *.cff.md
  LICENSE.md
