"""Send a file to a topic's two consumers: python sns_fan_out.py TOPIC_ARN FILE

Each reads it from its own queue, as in: node sqs_consumer.mjs QUEUE_URL ocr
"""

import sys
from pathlib import Path

import boto3

from coatcheck import Client
from coatcheck.integrations.sns import SnsClient

topic, path = sys.argv[1:]
cc = Client()
sns = SnsClient(boto3.client("sns"), cc)

# The file streams in. Its own hold has only to last until the message takes over.
envelope = cc.put(Path(path), content_type="application/pdf", ttl="1h")
with cc.context(consumers=["ocr", "archive"]):
    sns.publish(TopicArn=topic, Message=envelope)
