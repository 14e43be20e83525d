"""The entry point. It imports late, so that Ctrl-C during the imports ends quietly too."""

import sys

from dualplane.cli.text_encoding import escape_what_cannot_be_printed, leave_ascii_locale


def run() -> None:
    leave_ascii_locale()
    escape_what_cannot_be_printed()
    try:
        from dualplane.cli.main import main

        main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    run()
