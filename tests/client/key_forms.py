"""What CI systems, shells and editors make of a key in PEM."""

import base64
import json


def body(pem):
    return "\n".join(pem.splitlines()[1:-1])


FORMS = {
    "as it is": lambda pem: pem,
    "literal newlines": lambda pem: pem.replace("\n", "\\n"),
    "escaped twice": lambda pem: json.dumps(json.dumps(pem.replace("\n", "\r\n"))),
    "spaces": lambda pem: pem.replace("\n", " "),
    "one line": lambda pem: pem.replace("\n", ""),
    "quoted": lambda pem: f"'{pem}'",
    "crlf": lambda pem: pem.replace("\n", "\r\n"),
    "base64": lambda pem: base64.b64encode(pem.encode()).decode(),
    "wrapped base64": lambda pem: base64.encodebytes(pem.encode()).decode(),
    "base64 of utf-16": lambda pem: base64.b64encode(pem.encode("utf-16")).decode(),
    "body": body,
    "body in one line": lambda pem: body(pem).replace("\n", ""),
    "bytes": str.encode,
    "der": lambda pem: base64.b64decode(body(pem)),
}
