"""The entry point. It imports late, so that Ctrl-C during the imports ends quietly too."""

import sys


def run() -> None:
    try:
        from dualplane.cli.main import main

        main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    run()
