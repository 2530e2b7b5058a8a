"""The URLs that a recipe may give in place of a path. The rules and the trainer both ask here."""

import re

STORE_SCHEMES = ("s3", "gs", "az")
HUB_DATASETS = "hf://datasets/"

_URL = re.compile(r"\s*([A-Za-z][-+\w]*)://([^/]*)/?(.*)", re.DOTALL)
# A user or password, which may itself hold a slash, or a query. A `?` alone is a wildcard.
_CREDENTIALS = re.compile(r"://([^/]*@|[^/]*:[^@]*@)|\?[-\w.]+=")
_BUCKET = re.compile(r"[A-Za-z0-9$][-\w.]*", re.ASCII)
_DATASET = re.compile(r"[-\w.]+/[-\w.]+(@[^/]+)?(/.*)?", re.ASCII)


def is_url(path: str | None) -> bool:
    return path is not None and _URL.match(path) is not None


def split_url(url: str) -> tuple[str, str, str]:
    """Its scheme, its bucket, and its key with no slash at either end. Nothing in it is percent-encoded."""
    if not (found := _URL.match(url)):
        raise ValueError(f"{url} is no URL")
    return found[1], found[2], found[3].strip("/")


def join_url(url: str, *names: object) -> str:
    return "/".join([url.rstrip("/"), *map(str, names)])


def has_credentials(url: str) -> bool:
    """Whether it has a user, a password or a signature, and so must not be repeated anywhere."""
    return is_url(url) and _CREDENTIALS.search(url) is not None


def why_unusable(url: str, *, takes_datasets: bool = False) -> tuple[str, str] | None:
    """What is wrong with a URL, and the fix. Neither repeats more of it than its scheme."""
    scheme, bucket, key = split_url(url)
    if has_credentials(url):
        return (
            "the URL has a user, a password or a signature, which all who may read the recipe would see",
            "write it as s3://BUCKET/KEY, and give the keys by objectStore.secretName or the environment",
        )
    if url != url.strip():
        return "the URL begins or ends with white space", "remove that"
    if scheme == "hf" and takes_datasets:
        if bucket != "datasets" or not _DATASET.fullmatch(key):
            return "it names no data set", f"write {HUB_DATASETS}OWNER/NAME, perhaps with @REVISION and /PATH"
    elif scheme not in STORE_SCHEMES:
        known = [f"{each}://" for each in STORE_SCHEMES] + ([HUB_DATASETS] if takes_datasets else [])
        return f"{scheme}:// cannot be used here", f"use {', '.join(known[:-1])} or {known[-1]}"
    elif not _BUCKET.fullmatch(bucket):
        fix = f"write {scheme}://BUCKET/KEY; a server's address goes in objectStore.endpoint"
        return "it does not begin with a bucket's name", fix
    if key and ({"", ".", ".."} & {*key.split("/")} or not key.isprintable()):
        return "its key has //, a part that is . or .., or a control character", "write it without"
    return None
