"""An error as an HTTP reply."""

from starlette.responses import JSONResponse

from dualplane.schemas.api import ErrorBody, http_status
from dualplane.schemas.errors import DualplaneError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def error_response(error: DualplaneError) -> JSONResponse:
    status = http_status(error)
    return JSONResponse(ErrorBody(error=str(error), path=error.path).model_dump(), status, _HEADERS.get(status))
