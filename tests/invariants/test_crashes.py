import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from coatcheck.errors import UnavailableError
from coatcheck.units import MIB
from coatcheck_app.catalog import schema
from coatcheck_app.sandbox import pass_time
from coatcheck_app.service import verifying
from coatcheck_app.service.core import Service
from coatcheck_app.settings import Settings
from tests.invariants.rig import SOAK, soaking
from tests.support.inspecting import DAY
from tests.support.service_process import ServiceProcess

WRITERS, KILLS = 4, 2 * SOAK
SIZES = [0, 100, 100, 50_000, 50_000, 2 * MIB + 1]


def content_of(seed):
    chance = random.Random(seed)
    return chance.randbytes(chance.choice(SIZES))


def write_until_the_server_dies(service, chance, acknowledged, progress):
    """Seeds repeat, so that some bytes are known. Erasures keep deletes in flight too."""
    with service.client(retries=0) as client, suppress(UnavailableError):
        while True:
            seed = chance.randrange(40 * KILLS)
            acknowledged[seed] = client.put(content_of(seed))
            progress.release()
            if chance.random() < 0.3:
                client.erase(client.put(chance.randbytes(64)))


@soaking
def test_every_acknowledged_payload_outlives_kills_and_the_rest_is_swept(new_catalog, tmp_path, record_property):
    chance, acknowledged, url = random.Random(0), {}, new_catalog()
    with ServiceProcess(tmp_path, database_url=url, sweep_interval="0.05") as service:
        for _ in range(KILLS):
            progress = threading.Semaphore(0)
            with ThreadPoolExecutor(WRITERS) as pool:
                writers = [
                    pool.submit(write_until_the_server_dies, service, random.Random(seed), acknowledged, progress)
                    for seed in chance.sample(range(10**9), WRITERS)
                ]
                under_load = all(progress.acquire(timeout=60) for _ in range(chance.randint(5, 40)))
                service.kill()
            for writer in writers:
                writer.result()
            assert under_load
            service.start()
        with service.client() as client:
            assert [seed for seed, envelope in acknowledged.items() if client.get(envelope) != content_of(seed)] == []

    with Service(Settings(data_dir=service.data_dir, database_url=url)) as stopped:
        assert verifying.verify(stopped, True, lambda *_: None).findings == []
        for _ in range(2):
            pass_time(stopped, 1000 * DAY)
        with stopped.database.engine.connect() as connection:
            assert connection.execute(schema.loose_keys.select()).all() == []
    assert service.blob_files() == []
    record_property("acknowledged", len(acknowledged))
