"""A model that never loads."""


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        raise RuntimeError("this model is broken on purpose")

    def execute(self, requests: list[object]) -> list[object]:
        return []
