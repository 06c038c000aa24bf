"""For MLServer rather than Triton: OUTPUT = 3 * INPUT."""

from typing import Any

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Triple(MLModel):  # type: ignore[misc]  # MLServer lives in another environment.
    async def predict(self, payload: Any) -> Any:
        values = NumpyCodec.decode_input(payload.inputs[0])
        output = NumpyCodec.encode_output("OUTPUT", values * 3)
        return InferenceResponse(model_name=self.name, outputs=[output])
