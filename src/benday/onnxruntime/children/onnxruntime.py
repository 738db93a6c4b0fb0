"""What a spawned process finds under this name. It replaces itself in `sys.modules`."""

from benday.onnxruntime import install

install()
