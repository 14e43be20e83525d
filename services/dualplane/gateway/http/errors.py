"""An error as an HTTP reply."""

import logging

from starlette.responses import JSONResponse

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.auth.tenant_wording import request_error
from dualplane.schemas.api.bodies import ErrorBody, http_status
from dualplane.schemas.errors import DualplaneError

log = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def error_for(caller: Caller | None, error: DualplaneError) -> DualplaneError:
    """A tenant is not told the cluster's details, so they go to the log for its admin."""
    if caller is None or caller.tenant is None:
        return error
    plain = request_error(error)
    if str(plain) != str(error):
        log.info("a request of tenant %s failed: %s", caller.tenant, error, extra={"tenant": caller.tenant})
    return plain


def error_response(error: DualplaneError) -> JSONResponse:
    status = http_status(error)
    return JSONResponse(ErrorBody(error=str(error), path=error.path).model_dump(), status, _HEADERS.get(status))
