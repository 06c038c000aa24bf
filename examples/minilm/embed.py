"""Serves all-MiniLM-L6-v2 from two real Triton servers behind the gateway. See README.md."""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from harness.address import Address
from harness.components import CACHE
from harness.gateway import Gateway
from harness.generators import loadgen
from harness.models import Model, python_backend, tensor
from harness.triton import Triton

QUESTION = "How are particle collisions detected?"
SENTENCES = [
    "Bake the loaf until its crust turns brown.",
    "Silicon sensors record the tracks left when protons smash together.",
    "The night train to Vienna leaves from platform four.",
    "A graphics card multiplies large matrices quickly.",
]


def minilm() -> Model:
    def download(name: str) -> str:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", name, cache_dir=CACHE / "huggingface")

    files = python_backend(
        weights=download("onnx/model_quantized.onnx"), tokenizer=download("tokenizer.json")
    )
    config = {
        **files,
        "max_batch_size": 32,
        "input": [tensor("SENTENCE", "STRING", 1)],
        "output": [tensor("EMBEDDING", "FP32", 384)],
    }
    return Model("minilm", config, Path(__file__).with_name("model.py"))


def embed(address: Address, sentences: list[str]) -> NDArray[Any]:
    """Ordinary tritonclient code. It cannot tell the gateway from a server."""
    column = np.array([[sentence] for sentence in sentences], dtype=object)
    request = triton.InferInput("SENTENCE", column.shape, "BYTES").set_data_from_numpy(column)
    with triton.InferenceServerClient(address.grpc) as client:
        return np.asarray(client.infer("minilm", [request]).as_numpy("EMBEDDING"))


def compare(gateway: Gateway, servers: list[Triton]) -> None:
    vectors = embed(gateway.address, [QUESTION, *SENTENCES])
    print(f"Similarity to {QUESTION!r}:")
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True))[::-1]:
        print(f"  {similarity:5.2f}  {sentence}")
    for server in servers:
        if not np.array_equal(vectors, embed(server.address, [QUESTION, *SENTENCES])):
            sys.exit(f"The server at {server.address.grpc} gave other embeddings than the gateway.")
    print("The gateway's embeddings equal each server's own, bit for bit.")


def measure(gateway: Gateway, servers: list[Triton], duration: str) -> None:
    before = [server.successes("minilm") for server in servers]
    flags = ["--concurrency-range=8", f"--duration={duration}", f"--string-data={SENTENCES[1]}"]
    (level,) = loadgen(gateway.address, "grpc", "minilm", *flags)
    latency = level["latency_ms"]
    print(
        f"loadgen: {level['items_per_second']:.0f} sentences a second,"
        f" p50 {latency['p50']:.1f} ms, p99 {latency['p99']:.1f} ms"
    )
    for server, earlier in zip(servers, before, strict=True):
        print(f"  {server.address.grpc} served {server.successes('minilm') - earlier} requests")
    if level["errors"]:
        sys.exit(f"Requests failed: {level['errors']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--duration", default="10s", help="how long loadgen measures")
    duration = parser.parse_args().duration
    model = minilm()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [stack.enter_context(Triton(folder / name, [model])) for name in ("a", "b")]
        flags = [f"--backend=cpu={server.address.grpc}" for server in servers]
        gateway = stack.enter_context(Gateway(folder / "gateway", flags=flags))
        gateway.await_ready()
        compare(gateway, servers)
        measure(gateway, servers, duration)


if __name__ == "__main__":
    main()
