"""Runs coffea's wrapper on chunks of events at once, and prints what it got as JSON.

coffea_job.py GRPC_ADDRESS MODEL VERSION EVENTS
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import awkward
import numpy as np
from coffea.ml_tools import triton_wrapper

WORKERS = 4


class Wrapper(triton_wrapper):
    # Its retries would hide a failure.
    max_retry_attempts = -1

    def prepare_awkward(self, events):
        return [], {"output_list": ["OUTPUT"], "input_dict": {"INPUT": events}}


def work(url, events):
    wrapper = Wrapper(url, client_args={"ssl": False})
    outputs = wrapper(awkward.Array(events))["OUTPUT"].to_list()
    return {"batch_size": wrapper.batch_size, "outputs": outputs}


if __name__ == "__main__":
    address, model, version, count = sys.argv[1:]
    urls = [f"triton+grpc://{address}/{model}/{version}"] * WORKERS
    events = np.arange(4 * int(count), dtype=np.float32).reshape(-1, 4)
    with ThreadPoolExecutor(WORKERS) as pool:
        print(json.dumps(list(pool.map(work, urls, np.array_split(events, WORKERS)))))
