collect_ignore_glob = ["*.py"]  # the generator needs another environment, and holds no tests
