# Formatters, linters and the type checker.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-format=22
  - clang-tools=22
  - shellcheck=0.11
  - ruff=0.16
  - mypy=1.20
  - python=3.12
  - types-psutil
  - types-pyyaml
