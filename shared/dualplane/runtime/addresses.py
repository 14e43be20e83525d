"""Broker addresses: one URL, or several separated by commas."""

import re


def without_credentials(urls: str) -> str:
    """Safe to show, even when the URL is so malformed that a parser would take the password for a host."""
    return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", url.strip()) for url in re.split(r",(?=\s*\w+://)", urls))
