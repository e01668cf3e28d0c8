"""The commands and settings of the operator's pages, run as the pages have them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from coatcheck import Client
from coatcheck.units import MIB
from coatcheck_app.settings import load_settings
from tests.scale.rig import blobs_in, bucket_url, eventually, path_of, raw, redis_url
from tests.support.nginx import Nginx
from tests.support.pages import blocks
from tests.support.raw_http import RawHttp, problem, reply_on
from tests.support.server_fixtures import server_or_skip
from tests.support.service_process import COATCHECK, ServiceProcess


class Machine(ServiceProcess):
    """Starts by a shell script, whose last command is the service."""

    script = "coatcheck serve"

    def __init__(self, folder, env):
        super().__init__(folder, env=env | {"PATH": f"{Path(COATCHECK).parent}{os.pathsep}{os.environ['PATH']}"})
        self.configure(listen_port=self.port)

    def run(self, script):
        subprocess.run(["sh", "-euc", script], env=self.env, cwd=self.folder, check=True)

    def serve_by(self, script):
        self.stop()
        self.script = script
        self.start()

    def _launch(self):
        self._greetings = self.log.count("is listening") if self._log.exists() else 0
        script = re.sub("^coatcheck serve", r"exec \g<0>", self.script, flags=re.MULTILINE)
        self._spawn("sh", "-euc", script, env=self.env, cwd=self.folder)


def test_every_key_and_envelope_outlives_the_recipe_from_one_machine_to_replicas(
    tmp_path, postgres, s3, redis_server, cleanup
):
    names, add_store, move, copy, drop_disk, start_replica = blocks("docs/scaling.md", "sh")
    assert re.findall(r"(\w+)=", names) == ["COATCHECK_DATA_DIR", "BUCKET", "DATABASE"]
    bucket = s3.new_bucket()
    env = s3.env | {"BUCKET": f"s3://{bucket}/coatcheck", "DATABASE": postgres.new_database()}
    laptop, other = (cleanup.push(Machine(tmp_path / name, env)) for name in ("my laptop", "other"))
    laptop.start()
    issued = []

    def issue(tenant):
        made = laptop.client().create_key(tenants=[tenant], scopes=["read", "write"]).key
        for key, content in ((made, b""), (made, os.urandom(3 * MIB)), (laptop.key, os.urandom(9))):
            issued.append((key, laptop.client(key=key).put(content, hold="kept", ttl="never"), content))

    def assert_all_read_from(machine):
        for key, envelope, content in issued:
            with Client(machine.url, key=key, retries=0) as client:
                is_same = client.get(envelope) == content
            assert is_same

    issue("first")
    revoked = laptop.client().create_key(tenants=["default"], scopes=["read"])
    laptop.client().revoke_key(revoked.id)
    another_store = f'[stores.quick]\nurl = "{redis_url(redis_server)}"\n\n[[placement]]\nstore = "quick"\n'
    laptop.serve_by(add_store.replace("[[placement]]", f'{another_store}tenants = ["quick"]\n\n[[placement]]'))
    issue("quick")
    issue("second")
    assert_all_read_from(laptop)
    laptop.run(move)
    assert_all_read_from(laptop)
    laptop.run(copy)
    assert problem(raw(laptop)("GET", path_of(issued[-1][1]))) == (503, "unavailable")

    assert laptop.blob_files() == []
    laptop.run(drop_disk)
    shutil.copy(laptop.folder / "coatcheck.toml", other.folder)
    for machine in (laptop, other):
        machine.serve_by(start_replica)
    issue("third")
    for machine in (laptop, other):
        assert_all_read_from(machine)
    assert RawHttp(other.url, revoked.key, None)("GET", path_of(issued[-1][1])).status == 401
    assert len(blobs_in(f"{bucket_url(s3, bucket)}/coatcheck")) == len(issued) - 2


def test_the_documented_settings_files_load(tmp_path):
    stores = []
    for text in blocks("docs/settings.md", "toml") + blocks("docs/scaling.md", "toml"):
        (path := tmp_path / "coatcheck.toml").write_text(text)
        stores.append(list(load_settings(path).stores))
    assert stores == [["disk"], ["quick", "bucket"]]


def test_the_documented_proxy_streams_a_large_upload_of_unknown_length(serve, tmp_path, cleanup):
    service, (location,) = serve(), blocks("docs/deployment.md", "nginx")
    block = "listen 127.0.0.1:$PORT;" + location.replace("http://127.0.0.1:8642", service.url)
    url = f"http://127.0.0.1:{cleanup.enter_context(server_or_skip(Nginx, tmp_path / 'nginx', block)).port}"
    http, content = RawHttp(url, service.key, None), os.urandom(8 * MIB)
    with http.begin("PUT", "/v1/payloads", {"Transfer-Encoding": "chunked"}) as connection:
        connection.sendall(b"%x\r\n%b\r\n" % (len(content), content))
        eventually(service.blob_files)  # before the body has ended
        connection.sendall(b"0\r\n\r\n")
        envelope = reply_on(connection).read()
    is_same = http("POST", "/v1/resolve", envelope).data == content
    assert is_same
