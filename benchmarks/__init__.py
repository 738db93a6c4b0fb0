"""Benday's speed and memory beside its peers. Run `python -m benchmarks --help`."""

import os

# Each of these reports usage over the network unless told otherwise before its import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
