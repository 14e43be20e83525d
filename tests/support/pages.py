"""What the tests in a browser do with the dashboard's page."""

from datetime import datetime
from zoneinfo import ZoneInfo

# Half an hour off UTC's hours, and not about to change its day, which would split today's counts.
SITE_ZONE = "Asia/Kolkata" if 1 <= datetime.now(ZoneInfo("Asia/Kolkata")).hour < 23 else "Pacific/Marquesas"
PHONE = {"width": 375, "height": 800}


def tile(page, name):
    return page.locator(".tile").filter(has=page.get_by_role("button", name=name, exact=True))


def tolerate(errors, words):
    errors[:] = [error for error in errors if words not in error]


def log_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def show_status(page, status):
    """For states that a real cluster takes long to reach."""
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
