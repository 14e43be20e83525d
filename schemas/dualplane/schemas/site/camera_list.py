"""Reads the camera list: a CSV file with one stream a row, and columns named like a stream's keys."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field

from dualplane.schemas.csv_tables import Row, read_table
from dualplane.schemas.errors import InvalidInput, LineError, TooLarge
from dualplane.schemas.limits import MAX_SITE_BYTES, MIB
from dualplane.schemas.names import checked, scoped_name, tenant_of
from dualplane.schemas.refusals import shorten
from dualplane.schemas.site.error_messages import validate, without_secrets
from dualplane.schemas.site.field_types import FieldType
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.site.templates import Fields, StreamEntry, Templates

_FIELDS = {key: FieldType(field.annotation) for key, field in StreamEntry.model_fields.items()}
COLUMNS = ("name", "tenant", *(key for key, wanted in _FIELDS.items() if wanted.scalars), "password_env")

# By a heading's letters and digits.
_KEYS = {key.replace("_", ""): key for key in (*COLUMNS, *_FIELDS)} | {"url": "source", "templates": "template"}
# Likely, but not certain enough to act on.
_HINTS = {
    "name": ("camera", "stream", "id"),
    "source": ("address", "link", "rtsp", "uri"),
    "username": ("user", "login"),
    "password": ("pass", "pw", "pwd"),
    "fps": ("framerate", "rate", "framespersecond"),
}
# A spreadsheet writes these in its own language.
_TRUE = ("wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "ja", "oui", "sí", "si", "x", "1.0", "1,0")
_FALSE = ("falsch", "faux", "falso", "onwaar", "nein", "nee", "non", "0.0", "0,0")
_FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|NULL!|ERROR!)")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")


@dataclass
class CameraList:
    """The streams of a camera list, and what in it was ignored or looks wrong."""

    streams: dict[str, StreamSpec] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """`FILE:LINE` of each stream."""
    written: dict[str, Fields] = field(default_factory=dict, repr=False)
    """What each row sets itself."""
    warnings: list[str] = field(default_factory=list)


def parse_cameras(data: bytes, filename: str, templates: Templates | None = None) -> CameraList:
    if len(data) > MAX_SITE_BYTES:
        raise TooLarge(f"{filename}:1: the file has over {MAX_SITE_BYTES // MIB} MiB; remove what is not a camera")
    cameras, line = CameraList(), 1
    try:
        if not (table := read_table(data, lambda heading: _letters(heading) in _KEYS)):
            raise InvalidInput("there is no header; start the list with a row such as name,source,model")
        header, rows = table
        line = header.line
        columns = _columns(header)
        cameras.warnings += [f"{filename}:{line}: {warning}" for warning in _ignored(header, rows, columns)]
        for line, cells in rows:
            written = {key: cells[index] for index, key in columns.items() if index < len(cells)}
            if values := _values(written):
                name = _name(values)
                if name in cameras.streams:
                    raise InvalidInput(f"{name} is already at {cameras.places[name]}; remove or rename one")
                cameras.written[name], cameras.places[name] = _fields(values), f"{filename}:{line}"
                cameras.streams[name] = _stream(cameras.written[name], templates or Templates())
                cameras.warnings += [f"{filename}:{line}: {warning}" for warning in _password_warnings(values)]
    except InvalidInput as error:
        line = error.line if isinstance(error, LineError) else line
        raise InvalidInput(f"{filename}:{line}: {without_secrets(error)}") from None
    if not cameras.streams:
        cameras.warnings.append(f"{filename}:{header.line}: there is no camera below the header")
    return cameras


def _letters(heading: str) -> str:
    return "".join(_words(heading))


def _words(heading: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading).casefold())


def _columns(header: Row) -> dict[int, str]:
    columns: dict[int, str] = {}
    for index, heading in enumerate(header.cells):
        if key := _KEYS.get(_letters(heading)):
            if key in columns.values():
                raise InvalidInput(f"two columns give the {key}; remove or rename one")
            columns[index] = key
    for index, heading in enumerate(header.cells):
        if index not in columns and (meant := _near_miss(heading)) and meant not in columns.values():
            fix = f"did you mean {meant!r}? If not, start it with 'note'"
            raise InvalidInput(f"unknown column {shorten(heading.strip())!r}; {fix}")
    if "name" not in columns.values():
        raise InvalidInput("there is no column 'name'; add it")
    if not {"model", "template"} & set(columns.values()):
        raise InvalidInput("there is no column 'model'; add it, or a column 'template'")
    return columns


def _near_miss(heading: str) -> str | None:
    letters = _letters(heading)
    if letters.startswith("note"):
        return None
    spellings = _KEYS | {hint: key for key, hints in _HINTS.items() for hint in hints}
    shuffled = [known for known in _KEYS if sorted(known) == sorted(letters)]
    close = difflib.get_close_matches(letters, spellings, n=1, cutoff=0.8)
    within = [word for word in _words(heading) if word in _KEYS]
    return next((spellings[known] for known in (*shuffled, *close, *within) if spellings[known] in COLUMNS), None)


def _ignored(header: Row, rows: list[Row], columns: dict[int, str]) -> Iterator[str]:
    filled = {index for row in rows for index, cell in enumerate(row.cells) if cell.strip()}
    for index in sorted(filled - set(columns)):
        heading = header.cells[index].strip()
        if not _letters(heading).startswith("note"):
            which = repr(shorten(heading)) if heading else f"{index + 1}, which has no heading,"
            meant = _near_miss(heading)
            yield f"column {which} is ignored" + (f"; the column {meant!r} is used" if meant else "")


def _values(written: dict[str, str]) -> dict[str, str]:
    """The cells that are not empty, as their writer sees them."""
    # Where other cells are padded too, the spaces around a password are layout.
    is_padded = any(cell.strip() and cell != cell.strip() for key, cell in written.items() if key != "password")
    values = {}
    for key, cell in written.items():
        text = cell if key == "password" else _INVISIBLE.sub("", cell).replace("\xa0", " ")
        text = text if key == "password" and not is_padded else text.strip()
        if kept_as_text := re.fullmatch(r'="(.*)"', text):
            text = kept_as_text[1].replace('""', '"')
        if _FORMULA_ERROR.fullmatch(text):
            raise InvalidInput(f"the {key} is a formula's error; format the cell as text, and type it again")
        if "\n" in text:
            raise InvalidInput(f"the {key} runs over several lines; remove the line break, or close the quote")
        if text.strip():
            values[key] = text
    return values


def _name(values: dict[str, str]) -> str:
    if "name" not in values:
        raise InvalidInput("the name is empty; fill it in, or remove the row")
    name, tenant = values["name"], values.get("tenant")
    if "://" in name:
        raise InvalidInput("the name is a URL; check that the cells are under the right headings")
    name = checked(scoped_name, f"{tenant}/{name}" if tenant and "/" not in name else name)
    if tenant not in (None, tenant_of(name)):
        raise InvalidInput("the name and the tenant column give different tenants; correct one")
    return name


def _fields(values: dict[str, str]) -> Fields:
    fields = {key: _typed(key, text) for key, text in values.items() if key in _FIELDS}
    if "password_env" in values:
        if "password" in values:
            raise InvalidInput("both password and password_env are filled in; empty one")
        fields["password"] = {"env": values["password_env"]}
    return fields


def _stream(own: Fields, templates: Templates) -> StreamSpec:
    fields = templates.fill_in(own)
    if not fields.get("model"):
        if "template" in own:
            raise InvalidInput("neither the row nor its template has a model; give one of them a model")
        raise InvalidInput("the model is empty; fill it in, name a template, or remove the row if it is not a camera")
    try:
        return validate(StreamEntry, fields).spec()
    except InvalidInput as error:
        if error.path[:1] == ("password",) and isinstance(own.get("password"), dict):
            raise InvalidInput("password_env is not a variable's name; write one such as DOCK_PASSWORD") from None
        raise


def _typed(key: str, text: str) -> object:
    types = _FIELDS[key].scalars
    if key not in COLUMNS:
        raise InvalidInput(f"{key} cannot be set in a cell; use a template of the site file, and a column 'template'")
    if key == "template":
        if "://" in text:
            raise InvalidInput("the template is a URL; check that the cells are under the right headings")
        return re.findall(r"[^\s,;+|\[\]]+", text)
    if str in types:
        return text
    text = unicodedata.normalize("NFKC", text)
    if bool in types and text.lower() in _TRUE + _FALSE:
        return text.lower() in _TRUE
    if float in types or int in types:
        if re.match(r"[1-9]\d{0,2},\d{3}(?!\d)", text):
            raise InvalidInput(
                f"{key}: the comma in {shorten(text)!r} may mark decimals or thousands; write it without"
            )
        text = re.sub(r"^(\d*),(?=\d)", r"\1.", text)
    return _FIELDS[key].read(text)


def _password_warnings(values: dict[str, str]) -> Iterator[str]:
    password = values.get("password", "")
    if password != password.strip():
        yield "the password starts or ends with a space, which is kept"
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", password):
        yield "the password looks like a number that a spreadsheet has rounded; format the column as text"
