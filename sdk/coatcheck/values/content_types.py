"""Which content types need a codec. Nothing else in an envelope tells a codec's bytes from a file's."""

import mimetypes
import re
from functools import cache

ARROW = "application/vnd.apache.arrow.stream"
PANDAS = f"{ARROW}; of=pandas"
PANDAS_TAGGED = "application/vnd.coatcheck.pandas"
NUMPY = "application/x-npy"
NUMPY_SCALAR = f"{NUMPY}; of=scalar"
NUMPY_TAGGED = "application/vnd.coatcheck.numpy"
NUMPY_OF_PANDAS = f"{NUMPY_TAGGED}; cells=pandas"

_BUILT_IN_CODECS = {
    ARROW: "arrow_codec()",
    **dict.fromkeys((PANDAS, PANDAS_TAGGED), "pandas_codec()"),
    **dict.fromkeys((NUMPY, NUMPY_SCALAR, NUMPY_TAGGED, NUMPY_OF_PANDAS), "numpy_codec()"),
}
# The common ones that Python's table lacks.
_FILE_TYPES = re.compile(
    r"""(image|audio|video|font|model|message|multipart)/.* | text/(?!x-).* | .*/octet-stream | .*\+(xml|zip|gzip)
    | application/(x-|vnd\.|vnd\.apache\.)?(
        gzip|zstd|bzip2?|xz|lz4|brotli|rar|(7z|rar|zip)-compressed|java-archive|android\.package-archive
        |parquet|avro|orc|arrow\.file|protobuf|google\.protobuf|cbor|msgpack|bson|sqlite3|ndjson|jsonl|yaml|toml|sql
        |dicom|rtf|ogg|mp4|mbox|www-form-urlencoded|(pgp|pkcs|pkix|ms-|openxmlformats-|oasis\.).*
    )""",
    re.VERBOSE,
)


def missing_codec(content_type: str | None) -> str | None:
    """The codec that bytes of this type call for, in words. None for a well-known type of file."""
    if content_type is None:
        return None
    if built_in := _BUILT_IN_CODECS.get(content_type):
        return f"coatcheck.codecs.{built_in}"
    media_type = content_type.partition(";")[0].strip().lower()
    return None if _FILE_TYPES.fullmatch(media_type) or media_type in _known_to_python() else "a Codec for that type"


@cache
def _known_to_python() -> frozenset[str]:
    """A new `MimeTypes` has none of the machine's own types, so machines agree."""
    return frozenset(name for table in mimetypes.MimeTypes().types_map_inv for name in table)
