"""Prints what the cluster sees in each frame. Needs DUALPLANE_URL and DUALPLANE_TOKEN.

python examples/result_subscriber.py 'retail/*' --durable counter
"""

import argparse
import asyncio
import sys

from dualplane.client import DualplaneError, Result, connect


def describe(result: Result) -> str:
    if result.status != "ok":
        return f"{result.status}: {result.reason}"
    return ", ".join(found.label for found in result.detections or result.classes[:1]) or "nothing"


async def follow(pattern: str, durable: str | None, count: int | None) -> None:
    async with connect() as cluster, cluster.subscribe(pattern, durable=durable) as results:
        print(f"following {pattern}", file=sys.stderr)
        seen = 0
        async for result in results:
            print(result.stream, result.seq, describe(result), flush=True)
            seen += 1
            if seen == count:
                return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints what the cluster sees in each frame.")
    parser.add_argument("pattern", help="TENANT/NAME, where * stands for any text")
    parser.add_argument("--durable", help="a name under which results are kept while this does not run")
    parser.add_argument("--count", type=int, help="stop after so many")
    arguments = parser.parse_args()
    try:
        asyncio.run(follow(arguments.pattern, arguments.durable, arguments.count))
    except DualplaneError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass
