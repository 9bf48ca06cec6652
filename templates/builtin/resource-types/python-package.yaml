name: builtin/python-package
description: A Python package
markers: [pyproject.toml, setup.py]
