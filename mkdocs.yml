site_name: fedloom
site_description: A federated-learning workbench in Python and PyTorch
strict: true
use_directory_urls: false
exclude_docs: "*.json"
validation:
  nav: { omitted_files: warn }
  links: { anchors: warn, absolute_links: warn, unrecognized_links: warn }
theme:
  name: material
  # Otherwise each page would fetch its fonts from Google.
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]
plugins:
  # By default only spaces and hyphens end a word, so one in brackets would not be found.
  - search: { separator: '[\s\-,;:=()\[\]"/]+' }
markdown_extensions:
  - tables
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences
nav:
  - Home: README.md
  - Tutorials:
      - A first comparison: tutorials/first-comparison.md
      - A new method: tutorials/new-method.md
      - A study across hospitals: tutorials/hospitals.md
      - A language model: tutorials/language-model.md
  - How-to guides:
      - Beginning: [guides/install.md, guides/choosing.md, guides/from-flower.md]
      - Data:
          - guides/data.md
          - guides/tables.md
          - guides/site-data.md
          - guides/windows.md
          - guides/text.md
          - guides/non-iid.md
      - Models and tasks:
          - guides/models.md
          - guides/pretrained.md
          - guides/regression.md
          - guides/statistics.md
          - guides/segmentation.md
      - Running and judging:
          - guides/experiments.md
          - guides/compare.md
          - guides/verdicts.md
          - guides/report.md
          - guides/paper.md
          - guides/validation.md
      - Hard conditions:
          - guides/personalisation.md
          - guides/byzantine.md
          - guides/time.md
          - guides/parts.md
      - Privacy: [guides/privacy.md, guides/audit.md]
      - Several machines: [guides/cluster.md, guides/deployment.md, guides/site-control.md]
      - Extending: [guides/own-method.md, guides/own-task.md]
  - The five papers:
      - papers/claims.md
      - papers/modelnet.md
      - papers/fedfbd.md
      - papers/pkd.md
      - papers/drdfl.md
      - papers/hfedsn.md
  - Results: [results/baselines.md, results/performance.md, results/scale.md]
  - Reference:
      - reference/commands.md
      - reference/keys.md
      - reference/python.md
      - reference/methods.md
      - reference/catalogue.md
      - reference/run-folder.md
      - reference/glossary.md
  - Design: [design/architecture.md, design/threat-model.md, CONTRIBUTING.md]
