"""`python -m dualplane.simulator FIRST [COUNT]` runs seeds. A single seed also prints its story and its log."""

import asyncio
import logging
import sys

from dualplane.simulator.cluster.scenario import simulate


class _VirtualTime(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{asyncio.get_running_loop().time():6.2f}  {record.getMessage()}"


def main(first: int, count: int = 1) -> int:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_VirtualTime())
    logging.basicConfig(level=logging.INFO if count == 1 else logging.CRITICAL, handlers=[handler])
    failed = 0
    for seed in range(first, first + count):
        outcome = simulate(seed)
        if outcome.faults or count == 1:
            print(f"seed {seed}:", *outcome.story, *outcome.faults, sep="\n", flush=True)
        failed += bool(outcome.faults)
    print(f"{count - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
