site_name: isolayer
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
hooks: [docs/reference/hook.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, fenced_code]
nav:
  - index.md
  - tutorial.md
  - Writing layers:
      - specs.md
      - fields.md
      - ops.md
      - control-flow.md
      - caches.md
      - linear-algebra.md
      - gradients.md
      - extending/functions.md
      - extending/gradients.md
      - extending/primitives.md
      - extending/kernels.md
      - gallery.md
  - Ready-made layers:
      - layers.md
      - flows.md
      - graphs.md
      - experts.md
      - pruning.md
      - sparsity.md
  - Using models:
      - coming-from.md
      - importing.md
      - backends.md
      - editing.md
      - fine-tuning.md
      - precision.md
      - libraries.md
      - distributed.md
      - checkpoints.md
      - deployment.md
      - gpu.md
      - versions.md
  - Evidence:
      - conformance.md
      - ports.md
      - kernels.md
      - bench.md
      - performance.md
      - keras-compared.md
  - Reference:
      - reference/api.md
      - reference/ops.md
      - architecture.md
