"""Recognise files that hold credentials."""

import re
from pathlib import Path

_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".oci", ".password-store", ".secrets"}
"""Everything below one of these counts."""
_ENDINGS = (".docker/config.json", ".config/gh/hosts.yml", ".modal.toml", ".comet.config")
_NAME = re.compile(
    r"""
      \.env([._-].*)? | .*\.env | \.envrc
    | [._]netrc | \.(pgpass|pypirc|npmrc|htpasswd|s3cfg|boto|databrickscfg|my\.cnf)
    | \.(bash|zsh|python)_history
    | id_(rsa|dsa|ecdsa|ed25519)([_-][\w-]*)?
    | .*\.(pem|key|p12|pfx|ppk|jks|keystore|keytab|kdbx|tfstate|kubeconfig)
    | kubeconfig(\.ya?ml)? | kaggle\.json | rclone\.conf | stored_tokens
    | (client_secret|.*service[_-]?account).*\.json
    | (.*[._-])? (credentials?|creds|secrets?|token|password|(api|access|wandb)[_-]?keys?)
      (\.(json|ya?ml|toml|ini|cfg|conf|txt|csv))?
    """,
    re.VERBOSE,
)
_HARMLESS = re.compile(r".*[._-](example|sample|template|dist)(\..*)?|.*(_to_|2)token\..*")
_OF_A_BACKUP = re.compile(r"^#|(~|#|\.(bak|old|orig|save|backup))+$")
_SOURCE_CODE = (".py", ".sh", ".md")
_KEY = re.compile(rb'\A\s*-----BEGIN [A-Z ]*PRIVATE KEY|"private_key": *"-----BEGIN ')
_LARGEST_KEY = 16 << 10


def looks_like_a_credential(path: Path) -> bool:
    """By its name, and the names of the folders in `path`. The file is not read."""
    name, text = _OF_A_BACKUP.sub("", path.name.lower()), f"/{path.as_posix()}"
    if _FOLDERS.intersection(path.parts) or "/.config/gcloud/" in text:
        return True
    if text.endswith(tuple(f"/{ending}" for ending in _ENDINGS)):
        return True
    if _HARMLESS.fullmatch(name) or name.endswith(_SOURCE_CODE):
        return False
    return path.parent.name == "secrets" or bool(_NAME.fullmatch(name))


def holds_a_private_key(file: Path) -> bool:
    """For keys that can have any name, such as ssh's and a Google service account's."""
    if file.suffix not in ("", ".json", ".txt"):
        return False
    try:
        if not file.is_file() or file.stat().st_size > _LARGEST_KEY:
            return False
        return bool(_KEY.search(file.read_bytes()))
    except OSError:
        return False  # then it cannot be sent either
