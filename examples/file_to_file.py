"""Scores a file of JSON lines. If it is stopped, the same command goes on where it left off.

    python file_to_file.py TARGET MODEL INPUT OUTPUT

Each line of INPUT is one row, such as {"X": [0.5, 1.5]}. Each line of OUTPUT has the model's Y for that row.
"""

import itertools
import json
import sys

import numpy as np

from resilient_infer import Client

ROWS = 32  # in a request


def count_finished(output):
    """A last line that was cut off is removed."""
    output.seek(0)
    count = size = 0
    for line in output:
        if line.endswith(b"\n"):
            count, size = count + 1, size + len(line)
    output.truncate(size)
    return count


def records(source):
    return (line for line in source if line.strip())


def batches(lines):
    while batch := list(itertools.islice(lines, ROWS)):
        yield {"X": np.array([json.loads(line)["X"] for line in batch], np.float32)}


def main(target, model, input_path, output_path):
    with open(input_path, encoding="utf-8-sig") as source, open(output_path, "a+b") as output, Client(target) as client:
        finished = count_finished(output)
        left = sum(1 for _ in records(source)) - finished
        source.seek(0)
        requests = batches(itertools.islice(records(source), finished, None))
        for result in client.map(model, requests, timeout=60, progress=True, total=-(-left // ROWS)):
            output.writelines(json.dumps({"Y": row}).encode() + b"\n" for row in result["Y"].tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
