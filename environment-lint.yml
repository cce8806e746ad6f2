# Formatters, linters and the type checker.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-format=22
  - clang-tools=22
  - clang-22  # for the headers that clang-tidy expects beside it
  - shellcheck=0.11
  - ruff=0.16
  - mypy=1.20
  - python=3.12
  - types-pyyaml
