"""The configuration of a model that tells what its server received."""

from harness.models import SOURCES, Model, python_backend, tensor

# Triton then hands every header to the model, as a parameter.
FORWARD_HEADERS = ["--http-header-forward-pattern=.*", "--grpc-header-forward-pattern=.*"]


def witness_model(name: str = "witness") -> Model:
    """`text_output` is JSON with the request's `sequence` id and its `parameters`."""
    config = {
        **python_backend(),
        "input": [tensor("text_input", "STRING", 1)],
        "output": [tensor("text_output", "STRING", 1)],
    }
    return Model(name, config, SOURCES / "witness.py")
