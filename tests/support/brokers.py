"""Throw-away brokers on loopback: moto's server for SQS, SNS and S3, librdkafka's mock cluster, RabbitMQ and NATS."""

import signal
import socket
import sys

import botocore.session

from tests.support.server_process import Server, find_program
from tests.support.service_process import clean_environment


class _Broker(Server):
    def _is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Moto(_Broker):
    def __init__(self, folder):
        super().__init__(folder)
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._session = botocore.session.Session()

    def client(self, service):
        credentials = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        return self._session.create_client(service, "us-east-1", endpoint_url=self.url, **credentials)

    def _launch(self):
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]
        self._spawn(*command, env=clean_environment() | self.env)


class Nats(_Broker):
    """With JetStream, on disk."""

    def _launch(self):
        program = find_program("nats-server", "nats-server", "/usr/sbin")
        self._spawn(program, "--addr", "127.0.0.1", "--port", self.port, "--jetstream", "--store_dir", self.folder)


class RabbitMq(_Broker):
    stop_signal = signal.SIGTERM  # which its start script passes on

    def _launch(self):
        program = find_program("rabbitmq-server", "rabbitmq-server", "/usr/lib/rabbitmq/bin")
        (self.folder / "rabbitmq.conf").write_text(
            f"max_message_size = {2**20}\nlog.file = false\nlog.console = true\n"
        )
        settings = {
            "NODENAME": "coatcheck@localhost",
            "NODE_IP_ADDRESS": "127.0.0.1",
            "NODE_PORT": self.port,
            "DIST_PORT": self._reserve_port(),
            "CONFIG_FILE": self.folder / "rabbitmq.conf",
            "ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "MNESIA_BASE": self.folder,
            "LOG_BASE": self.folder,
            "SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        }
        env = clean_environment() | {f"RABBITMQ_{name}": str(value) for name, value in settings.items()}
        env |= {"HOME": str(self.folder), "ERL_EPMD_ADDRESS": "127.0.0.1", "ERL_EPMD_PORT": str(self._reserve_port())}
        self._spawn("epmd", env=env)  # or Erlang would start one that outlives the tests
        self._spawn(program, env=env)


class MockKafka:
    """The cluster lives inside a client. A topic appears on first use, with 4 partitions of about 5 MB."""

    def __enter__(self):
        from confluent_kafka import Producer

        self._owner = Producer({"test.mock.num.brokers": 1, "log_level": 3})
        (broker,) = self._owner.list_topics(timeout=60).brokers.values()
        self.address = f"{broker.host}:{broker.port}"
        return self

    def __exit__(self, *_):
        self._owner.close()
