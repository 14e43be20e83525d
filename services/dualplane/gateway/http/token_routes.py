"""An admin's routes for tokens. An admin of one tenant sees and makes only that tenant's."""

from fastapi import APIRouter

from dualplane.gateway.http.dependencies import TheCaller, TheDesk
from dualplane.schemas.api.bodies import CreatedToken, RotatedToken, TokenInfo, TokenList, TokenRequest

router = APIRouter(tags=["tokens"])


@router.post("/tokens", status_code=201)
async def create_token(request: TokenRequest, desk: TheDesk, caller: TheCaller) -> CreatedToken:
    """The reply is the only place where the token ever appears."""
    return await desk.tokens.create(request, caller)


@router.get("/tokens")
async def list_tokens(desk: TheDesk, caller: TheCaller) -> TokenList:
    return TokenList(tokens=desk.tokens.visible(caller))


@router.delete("/tokens/{id_or_name}")
async def revoke_token(id_or_name: str, desk: TheDesk, caller: TheCaller) -> TokenInfo:
    """Also ends the token's open connections, here and on the broker."""
    return await desk.tokens.revoke(id_or_name, caller)


@router.post("/admin-token")
async def rotate_admin_token(desk: TheDesk, caller: TheCaller) -> RotatedToken:
    """Replaces the cluster's first admin token with a new one, and ends the old one's connections."""
    return await desk.tokens.rotate_admin(caller)
