"""An admin's routes for tokens. An admin of one tenant sees and makes only that tenant's."""

from typing import Annotated

from fastapi import APIRouter

from dualplane.gateway.http.dependencies import TheCaller, provide
from dualplane.gateway.state.tokens import TokenService
from dualplane.schemas.api.bodies import CreatedToken, RotatedToken, TokenInfo, TokenList, TokenRequest

Tokens = Annotated[TokenService, provide(TokenService)]

router = APIRouter(tags=["tokens"])


@router.post("/tokens", status_code=201)
async def create_token(request: TokenRequest, tokens: Tokens, caller: TheCaller) -> CreatedToken:
    """The reply is the only place where the token ever appears."""
    return await tokens.create(request, caller)


@router.get("/tokens")
async def list_tokens(tokens: Tokens, caller: TheCaller) -> TokenList:
    return TokenList(tokens=tokens.visible(caller))


@router.delete("/tokens/{id_or_name}")
async def revoke_token(id_or_name: str, tokens: Tokens, caller: TheCaller) -> TokenInfo:
    """Also ends the token's open connections, here and on the broker."""
    return await tokens.revoke(id_or_name, caller)


@router.post("/admin-token")
async def rotate_admin_token(tokens: Tokens, caller: TheCaller) -> RotatedToken:
    """Replaces the cluster's first admin token with a new one, and ends the old one's connections."""
    return await tokens.rotate_admin(caller)
