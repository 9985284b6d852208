"""KServe's own REST client, over our transport. It needs the package `kserve`.

python rest_client.py k8s://scorer-predictor.ml:http scorer
"""

import asyncio
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

from resilient_infer import AsyncTransport


async def main(target, model):
    client = InferenceRESTClient(RESTConfig(transport=AsyncTransport(target), protocol="v2"))
    try:
        for number in range(10):
            tensor = InferInput("INPUT0", [1], "INT64")
            tensor.set_data_from_numpy(np.array([number]))
            # The target decides where a request goes. This URL gives only its Host header and the start of its path.
            response = await client.infer("http://predictor", InferRequest(model, [tensor]), model_name=model)
            print(response.outputs[0].as_numpy())
    finally:
        await client.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
