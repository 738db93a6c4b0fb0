from importlib.util import find_spec

# Triton has no wheels for some platforms.
collect_ignore_glob = [] if find_spec("triton") and find_spec("cuda") else ["test_*.py"]
