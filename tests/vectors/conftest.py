collect_ignore_glob = ["*.py"]  # the generators need other environments, and hold no tests
