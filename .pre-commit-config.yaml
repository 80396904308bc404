repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and clang-format
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, pyi, c, c++, cuda]
