site_name: Muster
site_description: Launch PyTorch training fast, end it cleanly, and say why it failed.
site_dir: build/site
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the theme's own fonts would come from the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [site.css]

plugins:
  - search

markdown_extensions:
  - tables
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on a code host, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Start here:
      - Overview: index.md
      - tutorial.md
  - Coming from:
      - torchrun: guides/torchrun.md
      - accelerate and Trainer: guides/accelerate.md
      - Lightning: guides/lightning.md
      - DeepSpeed: guides/deepspeed.md
      - Megatron: guides/megatron.md
      - guides/any-command.md
  - Launching:
      - guides/running.md
      - guides/python.md
      - guides/hosts.md
      - guides/containers.md
      - guides/tasks.md
      - guides/preflight.md
      - guides/warm-start.md
  - Schedulers:
      - guides/slurm.md
      - guides/skypilot.md
      - guides/kubernetes.md
  - While it runs:
      - guides/watching.md
      - guides/comparing.md
      - guides/debugging.md
      - guides/failures.md
      - guides/hangs.md
      - guides/speed.md
      - guides/gpus.md
      - guides/restarts.md
      - guides/checkpoints.md
  - Data and training:
      - guides/data.md
      - guides/datasets.md
      - guides/object-stores.md
      - guides/recipes.md
  - Reference:
      - reference/commands.md
      - reference/python-api.md
      - reference/formats.md
      - reference/limits.md
      - reference/compatibility.md
      - reference/public-surface.md
      - reference/benchmarks.md
      - reference/architecture.md
