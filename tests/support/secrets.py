"""Files that change as those of a mounted Kubernetes Secret do."""

import tempfile
from pathlib import Path


class Secret:
    """Each file's path is an attribute. All change at once, when a link to their folder is swapped."""

    def __init__(self, folder, **contents):
        self._folder, self._contents = folder, {}
        folder.mkdir(exist_ok=True)
        self.update(**contents)
        for name in contents:
            (folder / name).symlink_to(f"..data/{name}")
            setattr(self, name, str(folder / name))

    def update(self, **contents):
        self._contents |= contents
        version = Path(tempfile.mkdtemp(dir=self._folder))
        for name, content in self._contents.items():
            (version / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (self._folder / "..next").symlink_to(version)
        (self._folder / "..next").replace(self._folder / "..data")


def pair(authority, name="127.0.0.1", **validity):
    """The contents of `cert` and `key`."""
    issued = authority.issue_cert(name, **validity)
    return {
        "cert": b"".join(pem.bytes() for pem in issued.cert_chain_pems),
        "key": issued.private_key_pem.bytes(),
    }
