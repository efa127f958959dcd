# tools/docs.sh gathers the pages in docs_dir, with the samples and headers that they link to.
site_name: stepkeep
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  navigation_depth: 2
nav:
  - README.md
  - Get started:
      - Install: docs/start/install.md
      - PyTorch: docs/start/pytorch.md
      - Lightning: docs/start/lightning.md
      - Hugging Face: docs/start/huggingface.md
      - Accelerate and Fabric: docs/start/accelerate.md
      - C++: docs/start/cpp.md
      - LibTorch: docs/start/libtorch.md
      - TorchScript and torch.export: docs/start/torchscript.md
      - C, Fortran and Rust: docs/start/c.md
  - Tasks:
      - docs/tasks/preemption.md
      - docs/tasks/rehearse.md
      - docs/tasks/change.md
      - docs/tasks/evaluate.md
      - docs/tasks/switch.md
      - docs/tasks/publish.md
      - docs/tasks/disk.md
      - docs/tasks/cluster.md
      - docs/tasks/sharded.md
      - docs/tasks/bucket.md
      - docs/tasks/errors.md
  - Reference:
      - docs/reference/settings.md
      - docs/reference/command.md
      - docs/reference/python.md
      - docs/reference/loop.md
      - docs/reference/attributes.md
      - docs/reference/loaders.md
      - docs/reference/storage.md
      - docs/reference/format.md
      - CHANGELOG.md
  - Explanations:
      - docs/explanation/saving.md
      - docs/explanation/reliability.md
      - docs/explanation/performance.md
      - docs/explanation/architecture.md
      - CONTRIBUTING.md
