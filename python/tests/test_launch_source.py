"""``whimbrel launch --source``: folders, archives and S3."""

import io
import json
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import zipfile

import pytest
from conftest import kill_group, wait_until
from launching import installed, site

FILES = {
    "train.sh": '#!/bin/sh\necho "$WHIMBREL_SIZE $(cat "data/a b é.txt") $(cat empty)"; pwd\n',
    "data/a b é.txt": "shipped",
    "empty": "",
}


@pytest.fixture
def local(tmp_path):
    with site(tmp_path) as made:
        yield made


def write_code(made):
    for name, text in FILES.items():
        made.write(f"code/{name}", text)
    (made.folder / "code" / "train.sh").chmod(0o755)
    return made.folder / "code"


def check_shipped(made, source, *command, size=2, env=None):
    """Returns the folders that the ranks ran in."""
    result = made.launch("-n", size, "--source", source, "--", *command, env=env)
    assert [result.ranks[rank][0] for rank in range(size)] == [f"{size} shipped "] * size
    assert list(made.temporary.glob("whimbrel-*")) == []
    return {lines[1] for lines in result.ranks.values()}


def test_a_folder_is_shipped_once_to_each_host_with_its_modes_and_links(tmp_path):
    with site(tmp_path, 2, 1) as made:
        code = write_code(made)
        (code / "data" / "link").symlink_to("../train.sh")
        (code / "large").write_bytes(bytes(3 << 20))
        folders = check_shipped(made, "code", "./data/link", size=3)
    assert len(folders) == 2 and str(code) not in folders


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_an_archive_is_unpacked(local, kind):
    archive = shutil.make_archive(local.folder / "my code", kind, write_code(local))
    assert len(check_shipped(local, archive, "./train.sh")) == 1


def test_an_archive_that_a_browser_has_unzipped_keeps_its_name_and_works(local):
    shutil.move(shutil.make_archive(local.folder / "a", "tar", write_code(local)), local.folder / "a.tar.gz")
    check_shipped(local, "a.tar.gz", "./train.sh")


def test_a_bad_source_is_named(local):
    code = write_code(local)
    shutil.make_archive(local.folder / "wrapped", "gztar", local.folder, "code")
    whole = (local.folder / "wrapped.tar.gz").read_bytes()
    (local.folder / "cut.tgz").write_bytes(whole[:-6])
    os.truncate(shutil.make_archive(local.folder / "cut", "zip", code), 100)
    local.write("linked/train.sh", "").with_name("up").symlink_to("../code")
    with (code / "huge").open("wb") as huge:
        huge.truncate(513 << 20)
    for source, cause in [
        ("absent", "--source absent: No such file"),
        ("code/train.sh", "neither a folder nor an archive"),
        ("gs://bucket/code", "gs:// is not supported"),
        (
            "wrapped.tar.gz",
            "train.sh is not in the source\nhint: give its path from the top of the source, "
            "which holds: code",
        ),
        ("cut.tgz", "--source cut.tgz: "),
        ("cut.zip", "--source cut.zip: invalid Zip"),
        ("linked", "up leads outside its folder"),
        ("code", "more than 512 MiB"),
    ]:
        result = local.launch("--source", source, "--", "sh", "train.sh", code=1)
        assert cause in result.stderr and result.stdout == ""


def write_archive(path, entries):
    """Each entry is a name, a tar type, and the content or the link's target."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, kind, text in entries:
                info = zipfile.ZipInfo(name)
                info.external_attr = (
                    (stat.S_IFLNK if kind == tarfile.SYMTYPE else stat.S_IFREG) | 0o777
                ) << 16
                archive.writestr(info, text)
        return
    with tarfile.open(path, "w") as archive:
        for name, kind, text in entries:
            info, content = tarfile.TarInfo(name), text.encode() if kind == tarfile.REGTYPE else b""
            info.type, info.size, info.linkname = kind, len(content), "" if content else text
            archive.addfile(info, io.BytesIO(content))


def test_an_archive_cannot_write_outside_its_folder(local):
    kept = local.write("outside/kept", "as it was")
    outside, file, link = kept.parent, tarfile.REGTYPE, tarfile.SYMTYPE
    both = [
        [("../../outside/new", file, "x")],
        [(f"{outside}/new", file, "x")],
        [("door", link, str(outside)), ("door/new", file, "x")],
        [("door", link, "../../outside"), ("door/deep/new", file, "x")],
        [("a", link, "."), ("a/a/a/door", link, "../../outside"), ("door/new", file, "x")],
    ]
    tar_only = [
        [("door", link, str(outside)), ("door/new", tarfile.DIRTYPE, "")],
        [("same", tarfile.LNKTYPE, str(kept)), ("same", file, "x")],
    ]
    for name, entries in [("a.zip", e) for e in both] + [("a.tar", e) for e in both + tar_only]:
        write_archive(local.folder / name, entries)
        assert f"error: --source {name}: " in local.launch("--source", name, "--", "true", code=1).stderr, (
            entries
        )
        assert (list(outside.iterdir()), kept.read_text()) == ([kept], "as it was")

    # A file takes the place of a link of its name, and is not written through it.
    write_archive(local.folder / "a.tar", [("same", link, str(kept)), ("same", file, "new")])
    assert local.launch("--source", "a.tar", "--", "cat", "same").stdout == "new"
    assert kept.read_text() == "as it was"


UPLOAD = """
import pathlib, socket, sys, urllib.parse, urllib.request
socket.create_connection(("127.0.0.1", 8333)).close()
for path in filter(pathlib.Path.is_file, pathlib.Path("bucket").rglob("*")):
    url = f"http://127.0.0.1:8888/buckets/{urllib.parse.quote(str(path))}"
    request = urllib.request.Request(url, path.read_bytes(), {"Content-Type": "text/plain"}, method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20)
"""


def test_an_archive_or_a_prefix_comes_from_s3(local):
    weed = shutil.which("weed") or installed("seaweedfs", "weed")
    code, bucket, prefix = write_code(local), local.folder / "bucket", local.prefix(local.hosts[0])
    shutil.copytree(code, bucket / "v1" / "code")
    shutil.make_archive(bucket / "v1" / "code", "gztar", code)
    user = {
        "name": "test",
        "credentials": [{"accessKey": "id", "secretKey": "key"}],
        "actions": ["Read", "List"],
    }
    local.write("s3.json", json.dumps({"identities": [user]}))
    flags = "-dir=. -ip=127.0.0.1 -master.peers=none -master.volumeSizeLimitMB=8 -s3 -s3.config=s3.json"
    # It makes sockets with fixed names in /tmp, so it gets its own, which may hide the program's path.
    private = 'exec 3<"$0" && mount --bind "$PWD" /tmp && cd /tmp && exec /proc/self/fd/3 "$@"'
    with (local.folder / "weed.log").open("w") as log:
        command = [*prefix, "sh", "-c", private, weed, "-logtostderr", "server", *flags.split()]
        server = subprocess.Popen(command, cwd=local.folder, stdout=log, stderr=log, start_new_session=True)
    local.stack.callback(kill_group, server)

    def uploaded():
        assert server.poll() is None, (local.folder / "weed.log").read_text()
        if "Start Seaweed S3 API Server" not in (local.folder / "weed.log").read_text():
            return False
        return subprocess.run([*prefix, sys.executable, "-c", UPLOAD], cwd=local.folder).returncode == 0

    wait_until(uploaded)
    env = {
        "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
        "AWS_ACCESS_KEY_ID": "id",
        "AWS_SECRET_ACCESS_KEY": "key",
    }
    env |= {"AWS_ENDPOINT_URL_S3": env["AWS_ENDPOINT_URL"], "no_proxy": "*", "NO_PROXY": "*"}
    check_shipped(local, "s3://bucket/v1/code.tar.gz", "./train.sh", env=env)
    check_shipped(local, "s3://bucket/v1/code", "sh", "train.sh", env=env)
    check_shipped(local, "s3://bucket/v1/code/", "sh", "train.sh", env=env)
    for url, secret, cause in [
        ("s3://bucket/v1/absent.zip", "key", "not found"),
        ("s3://bucket/v1/co", "key", "no objects are under it"),
        ("s3://bucket/v1/code.tar.gz", "wrong", "SignatureDoesNotMatch"),
    ]:
        result = local.launch(
            "--source", url, "--", "true", code=1, env={**env, "AWS_SECRET_ACCESS_KEY": secret}
        )
        assert f"--source {url}: " in result.stderr and cause in result.stderr
