"""Scores a data set on a Dask cluster. Needs `pip install distributed`.

python dask_batch.py                  on a fake fleet, one of whose replicas is killed on the way
python dask_batch.py TARGET MODEL     on real servers, whose model doubles its input X to give Y
"""

import sys

import distributed
import numpy as np

from resilient_infer import Client

DATA = np.arange(48_000, dtype=np.float32).reshape(-1, 4)


def score(partition, client, model):
    batches = ({"X": partition[start : start + 20]} for start in range(0, len(partition), 20))
    # Dask runs several of these at once, and together they fill the fleet, so each takes a small share.
    return np.concatenate([result["Y"] for result in client.map(model, batches, concurrency=2, timeout=60)])


def run(target, model, meanwhile=lambda: None):
    local = distributed.LocalCluster(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with local as cluster, distributed.Client(cluster) as dask:
        # Only its settings travel. The tasks of one worker share connections, and what is learnt of the replicas.
        tasks = dask.map(score, np.split(DATA, 30), client=Client(target), model=model, retries=0)
        distributed.wait(tasks, return_when="FIRST_COMPLETED")
        meanwhile()
        scores = np.concatenate(dask.gather(tasks))
    assert np.array_equal(scores, 2 * DATA)
    print(f"all calls succeeded, for {len(scores)} rows")


def main():
    if len(sys.argv) > 1:
        run(*sys.argv[1:])
        return
    from resilient_infer.testing import Fleet  # the workers do not need it

    with Fleet(replicas=3, models={"double": lambda inputs: {"Y": 2 * inputs["X"]}}, latency=0.02) as fleet:
        run(fleet.url, "double", meanwhile=fleet[0].crash)


if __name__ == "__main__":
    main()
