"""The service's settings: flags over `COATCHECK_*` variables over a TOML file."""

import base64
import difflib
import math
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

import structlog
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict, SettingsError

from coatcheck.control import Tenant
from coatcheck.errors import ConfigurationError
from coatcheck.local import DEFAULT_PORT, default_data_dir
from coatcheck.strict import explain
from coatcheck.units import GIB, MIB, parse_duration, parse_size, parse_ttl

log = structlog.get_logger()
_KUBERNETES_LINK = re.compile("(^|_)(port|service)(_|$)")

Seconds = Annotated[float, BeforeValidator(parse_duration)]
Size = Annotated[int, BeforeValidator(parse_size)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def _check_admin_key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{16,}", plain := key.get_secret_value().strip()):
        raise ValueError("an admin key has at least 16 ASCII characters, and no spaces")
    return SecretStr(plain)


def _check_master_key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[A-Za-z0-9+/_-]{43}=", plain := key.get_secret_value().strip()):
        raise ValueError("a master key is 32 bytes in base64, as `coatcheck master-key new` prints")
    return SecretStr(plain)


def _check_public_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
        raise ValueError("write it as https://host/path")
    return url.rstrip("/")


def _check_not_empty(url: SecretStr) -> SecretStr:
    if not (plain := url.get_secret_value().strip()):
        raise ValueError("it is empty: give a URL, or leave the setting out to use this machine's disk")
    return SecretStr(plain)


def _parse_hold_ttl(ttl: Any) -> float:
    return math.inf if ttl == math.inf else parse_ttl(ttl)


def _split_commas(given: Any) -> Any:
    return given.split(",") if isinstance(given, str) else given


MasterKey = Annotated[SecretStr, AfterValidator(_check_master_key)]
SecretUrl = Annotated[SecretStr, AfterValidator(_check_not_empty)]


class StoreSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    url: SecretUrl
    compress: bool | None = None
    """By default, remote stores."""
    encrypt: bool | None = None
    """By default, whenever there is a master key."""
    read_cache: bool | None = None
    """By default, remote stores that are not caches themselves."""


class PlacementRule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    store: str
    max_size: Annotated[Size, Field(gt=0)] | None = None
    tenants: Annotated[list[Tenant], Field(min_length=1)] | None = None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="COATCHECK_", env_ignore_empty=True, extra="forbid", frozen=True, hide_input_in_errors=True
    )

    # Not `host` and `port`: Kubernetes sets COATCHECK_PORT for a service of that name.
    listen_host: str = "127.0.0.1"
    listen_port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    workers: int = Field(1, ge=1, le=256)
    public_url: Annotated[str, AfterValidator(_check_public_url)] | None = None
    admin_key: Annotated[SecretStr, AfterValidator(_check_admin_key)] | None = None

    data_dir: Folder = Field(default_factory=default_data_dir)
    database_url: SecretUrl | None = None
    store: SecretUrl | None = None
    stores: dict[str, StoreSettings] = {}
    placement: list[PlacementRule] = []
    read_cache_size: Size = GIB
    read_cache_max_age: Seconds = 3600
    master_key: MasterKey | None = None
    other_master_keys: Annotated[list[MasterKey], NoDecode, BeforeValidator(_split_commas)] = []

    default_ttl: Seconds = Field(30 * 86_400, ge=1)
    default_hold_ttl: Annotated[float, BeforeValidator(_parse_hold_ttl)] = math.inf
    release_grace: Seconds = 15 * 60
    tombstone_ttl: Seconds = 90 * 86_400
    sweep_interval: Seconds = Field(60, gt=0)
    undelete_window: Seconds = 3 * 86_400
    fence_interval: Seconds = Field(3, gt=0, le=10)
    upload_lease: Seconds = Field(15 * 60, ge=1)

    max_payload_size: Size = Field(100 * GIB, gt=0)
    max_value_size: Size = Field(64 * MIB, gt=0)
    max_transfers: int = Field(512, ge=1)
    max_buffered_size: Size = Field(256 * MIB, gt=0)
    idle_timeout: Seconds = Field(60, gt=0)
    default_quota: Size | None = None
    quotas: dict[Tenant, Size] = {}

    @model_validator(mode="after")
    def _check_stores(self) -> Self:
        if self.store and self.stores:
            raise ValueError("give either store (COATCHECK_STORE) or [stores.NAME], not both")
        for rule in self.placement:
            if rule.store not in self.named_stores:
                names = ", ".join(self.named_stores)
                raise ValueError(f"placement names the store {rule.store!r}, which is not among the stores: {names}")
        for name, store in self.stores.items():
            if store.encrypt and not self.master_key:
                raise ValueError(f"stores.{name} is to be encrypted, and there is no master_key")
        if self.other_master_keys and not self.master_key:
            raise ValueError("other_master_keys needs a master_key")
        return self

    @property
    def catalog_url(self) -> str:
        return self.database_url.get_secret_value() if self.database_url else f"sqlite:///{self.data_dir}/catalog.db"

    @property
    def named_stores(self) -> dict[str, StoreSettings]:
        url = self.store or SecretStr((self.data_dir / "blobs").as_uri())
        return self.stores or {"default": StoreSettings(url=url)}

    @property
    def master_keys(self) -> list[bytes]:
        """The one that wraps new data keys comes first."""
        keys = [self.master_key, *self.other_master_keys] if self.master_key else []
        return [base64.urlsafe_b64decode(key.get_secret_value()) for key in keys]

    @property
    def marker_check_interval(self) -> float:
        return min(self.fence_interval, self.sweep_interval)

    @property
    def sweep_clock_tick(self) -> float:
        """How often a worker counts its running time towards the undelete window."""
        return min(self.sweep_interval, 30)

    def quota_of(self, tenant: str) -> int | None:
        return self.quotas.get(tenant, self.default_quota)


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    config = config or (Path(named) if (named := os.environ.get("COATCHECK_CONFIG")) else None)
    try:
        from_file = tomllib.loads(config.read_text("utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"cannot read the settings file {config}: {error}") from None
    if config and not from_file:
        log.warning(f"the settings file {config} has no settings")
    # `Settings` would take these as its own options, such as a file to load.
    if private := next((name for name in from_file if name.startswith("_")), None):
        raise ConfigurationError(f"bad setting: {private}: unknown field")
    if config and isinstance(folder := from_file.get("data_dir"), str):
        # Run from another folder, the service would start a new, empty catalog.
        from_file["data_dir"] = config.parent / Path(folder).expanduser()
    _warn_of_typos()
    given = {name: value for name, value in flags.items() if value is not None}
    # Elsewhere an empty variable is unset. Here that would put payloads on a disk that may not last.
    empty = {name: "" for name in ("store", "database_url") if os.environ.get(f"COATCHECK_{name.upper()}") == ""}
    try:
        chosen = {**from_file, **EnvSettingsSource(Settings)(), **given}
        if chosen.get("stores"):
            empty.pop("store", None)
        return Settings(**{**empty, **chosen})
    except ValidationError as error:
        raise ConfigurationError(f"bad setting: {explain(error)}") from None
    except SettingsError as error:
        raise ConfigurationError(f"bad setting: {error}") from None


def _warn_of_typos() -> None:
    """Unknown variables cannot be refused, as clients and Kubernetes share the prefix."""
    for variable in os.environ:
        prefix, _, name = variable.lower().partition("_")
        if prefix == "coatcheck" and name not in Settings.model_fields and not _KUBERNETES_LINK.search(name):
            for meant in difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0.8):
                log.warning(f"{variable} is no setting, and is ignored: did you mean COATCHECK_{meant.upper()}?")
