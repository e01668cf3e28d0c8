"""Creating, listing and revoking API keys. A `caller` of None is an operator with the catalog itself."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import get_args

import structlog
from pydantic import TypeAdapter, ValidationError

from coatcheck.durable import make_folder, replacing
from coatcheck.errors import DeniedError, InvalidRequestError, NotFoundError, UnauthenticatedError
from coatcheck.local import ADMIN_KEY_FILE
from coatcheck.names import check_tenant
from coatcheck.replies import KeyInfo, NewKey, Page, Scope
from coatcheck.strict import Label, explain
from coatcheck_app.catalog import api_keys
from coatcheck_app.catalog.api_keys import ApiKey
from coatcheck_app.catalog.database import Database
from coatcheck_app.catalog.queries import Session
from coatcheck_app.service import audit, times
from coatcheck_app.service.access import Caller, authenticate, hash_secret
from coatcheck_app.settings import Settings

log = structlog.get_logger()
_GENERATED_ADMIN, _CONFIGURED_ADMIN = "admin", "configured-admin"
_ALL_SCOPES: list[Scope] = list(get_args(Scope))


def create(
    database: Database, caller: Caller | None, tenants: Sequence[str], scopes: Sequence[Scope], name: str | None
) -> NewKey:
    if not tenants or not scopes or not set(scopes) <= set(_ALL_SCOPES):
        raise InvalidRequestError("a key needs at least one tenant (or '*'), and scopes among read, write and admin")
    try:
        TypeAdapter(Label | None).validate_python(name)
    except ValidationError as error:
        raise InvalidRequestError(explain(error, "name")) from None
    covered = sorted({tenant if tenant == "*" else check_tenant(tenant) for tenant in tenants})
    secret, key_id = _new_secret(), secrets.token_hex(6)
    only_tenant = covered[0] if len(covered) == 1 and covered != ["*"] else None

    def add(session: Session) -> ApiKey:
        granted = [scope for scope in _ALL_SCOPES if scope in scopes]
        key = ApiKey(key_id, hash_secret(secret), name, covered, granted, only_tenant, session.now, None)
        api_keys.put(session, key)
        return key

    with audit.recording("create-key", caller, key=key_id, tenants=covered, scopes=sorted(set(scopes))):
        if caller is not None and not (all(map(caller.covers, covered)) and set(scopes) <= set(caller.key.scopes)):
            raise DeniedError("a key can create only keys within its own tenants and scopes")
        return NewKey(**describe(database.write(add)).model_dump(), key=secret)


def page(database: Database, caller: Caller | None, cursor: str | None, limit: int) -> Page[KeyInfo]:
    visible: list[ApiKey] = []
    after = cursor or ""
    while len(visible) <= limit and (keys := database.read(partial(api_keys.page, after=after, limit=1000))):
        visible += [key for key in keys if _may_manage(caller, key)]
        after = keys[-1].id
    more = len(visible) > limit
    return Page[KeyInfo](items=list(map(describe, visible[:limit])), cursor=visible[limit - 1].id if more else None)


def revoke(database: Database, caller: Caller | None, key_id: str) -> KeyInfo:
    def revoke_it(session: Session) -> ApiKey:
        key = api_keys.by_id(session, key_id)[0] if key_id.isprintable() else None
        if key is None or not _may_manage(caller, key):
            raise NotFoundError("there is no key with that id: give the id that the list of keys shows, not the key")
        facts.update(key=key.id)  # only now, as what was given for an id may be a secret
        api_keys.revoke(session, key_id)
        return key._replace(revoked_at=key.revoked_at or session.now)

    with audit.recording("revoke-key", caller) as facts:
        return describe(database.write(revoke_it))


def ensure_admin(database: Database, settings: Settings) -> Path | None:
    """Register the configured admin key, or else make the catalog's first. Gives the file that has a working one."""
    path = settings.data_dir / ADMIN_KEY_FILE
    with database.exclusively():
        if settings.admin_key is not None:
            _put_admin(database, _CONFIGURED_ADMIN, settings.admin_key.get_secret_value())
        elif not any(
            database.read(partial(api_keys.by_id, key_id=each))[0] for each in (_GENERATED_ADMIN, _CONFIGURED_ADMIN)
        ):
            make_folder(settings.data_dir)
            if path.exists():  # it opens some other catalog, and may be the only copy
                path.rename(path.with_name(f"{path.name}.{secrets.token_hex(4)}.old"))
            with replacing(path) as file:
                file.write((secret := _new_secret()).encode() + b"\n")
            _put_admin(database, _GENERATED_ADMIN, secret)
    with suppress(FileNotFoundError, UnauthenticatedError):
        authenticate(database, path.read_text("utf-8-sig").strip())
        return path
    return None


def describe(key: ApiKey) -> KeyInfo:
    return KeyInfo(
        id=key.id,
        name=key.name,
        tenants=key.tenants,
        scopes=key.scopes,
        default_tenant=key.default_tenant,
        created_at=times.instant(key.created_at),
        revoked_at=None if key.revoked_at is None else times.instant(key.revoked_at),
    )


def _put_admin(database: Database, key_id: str, secret: str) -> None:
    """The caller has the catalog exclusively."""
    hashed = hash_secret(secret)
    known, now = database.read(lambda session: api_keys.by_secret(session, hashed))
    key = ApiKey(key_id, hashed, None, ["*"], _ALL_SCOPES, "default", now, None)

    def replace_former(session: Session) -> None:
        former, _ = api_keys.by_id(session, key_id)
        api_keys.put(session, key)
        if former and former.revoked_at:  # remembered, in case old settings come back
            api_keys.put(session, former._replace(id=f"{key_id}-{secrets.token_hex(4)}"))

    if known is None:
        with audit.recording("create-key", key=key_id, tenants=key.tenants, scopes=key.scopes):
            database.write(replace_former)
    elif known.revoked_at is not None:
        log.warning("the configured admin key has been revoked, and stays so: set another", key=known.id)


def _may_manage(caller: Caller | None, key: ApiKey) -> bool:
    return caller is None or all(map(caller.covers, key.tenants))


def _new_secret() -> str:
    return "cck_" + secrets.token_hex(32)
