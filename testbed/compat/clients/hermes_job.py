"""Runs hermes's client, and prints what it got as JSON.

hermes_job.py requests|steps GRPC_ADDRESS MODEL COUNT
hermes_job.py monitor GRPC_ADDRESS MODEL COUNT METRICS_PORT
"""

import csv
import json
import sys
import time
from pathlib import Path

import numpy as np
from hermes.aeriel.client import InferenceClient
from hermes.aeriel.monitor import ServerMonitor


def collect(client, count):
    """The outputs by request id, and the errors."""
    outputs, errors = {}, []
    while len(outputs) + len(errors) < count:
        try:
            if (response := client.get()) is None:
                time.sleep(0.005)
            else:
                outputs[response[1]] = response[0].ravel().tolist()
        except RuntimeError as error:
            errors.append(str(error))
    return {"outputs": [outputs.get(number) for number in range(count)], "errors": errors}


def requests(address, model, count):
    with InferenceClient(address, model) as client:
        for number in range(count):
            client.infer(np.array([[number, 1, 2, 3]], np.float32), request_id=number)
        return collect(client, count)


def steps(address, model, count):
    with InferenceClient(address, model) as client:
        for number in range(count):
            flags = {"sequence_start": number == 0, "sequence_end": number == count - 1}
            client.infer(np.array([[number]], np.int32), number, sequence_id=1001, **flags)
        return collect(client, count)


def monitor(address, model, count, metrics_port):
    """The monitor's rows for `count` requests, after it has been seen to work."""
    (host, port), file = address.split(":"), Path("monitor.csv")
    ports = {"grpc_port": int(port), "metrics_port": int(metrics_port)}

    def rows():
        if not watcher.is_alive():
            sys.exit("the monitor has ended")
        time.sleep(0.2)
        return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []

    def executions():
        return sum(int(row["count"]) for row in rows())

    with ServerMonitor(model, host, str(file), 1, name="monitor", **ports) as watcher:
        while not rows():
            requests(address, model, 1)
        before = executions()
        requests(address, model, count)
        while executions() < before + count:
            pass
        return rows()


if __name__ == "__main__":
    task, address, model, count, *rest = sys.argv[1:]
    run = {"requests": requests, "steps": steps, "monitor": monitor}[task]
    print(json.dumps(run(address, model, int(count), *rest)))
