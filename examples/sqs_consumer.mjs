// An SQS consumer for Node 20, with no dependencies: node sqs_consumer.mjs QUEUE_URL [CONSUMER]
// It takes one batch, and needs COATCHECK_URL, COATCHECK_KEY and AWS credentials in the environment.
import { createHash, createHmac } from "node:crypto";

const [queue, consumer] = process.argv.slice(2);
const env = process.env;
const sha256 = (data) => createHash("sha256").update(data).digest("hex");

async function post(url, headers, body) {
  const response = await fetch(url, { method: "POST", headers, body });
  if (!response.ok) throw new Error(`${response.status} ${await response.text()}`);
  return response;
}

function coatcheck(path, envelope) {
  const headers = { authorization: `Bearer ${env.COATCHECK_KEY}`, "content-type": "application/json" };
  return post(env.COATCHECK_URL.replace(/\/$/, "") + path, headers, JSON.stringify(envelope));
}

// Signature Version 4. With the AWS SDK at hand, use its client instead.
async function sqs(action, request) {
  const url = new URL("/", env.AWS_ENDPOINT_URL ?? queue);
  const body = JSON.stringify({ QueueUrl: queue, ...request });
  const time = new Date().toISOString().replace(/[-:]|\.\d+/g, "");
  const scope = [time.slice(0, 8), env.AWS_REGION ?? env.AWS_DEFAULT_REGION, "sqs", "aws4_request"];
  const headers = {
    "content-type": "application/x-amz-json-1.0",
    host: url.host,
    "x-amz-date": time,
    ...(env.AWS_SESSION_TOKEN && { "x-amz-security-token": env.AWS_SESSION_TOKEN }),
    "x-amz-target": `AmazonSQS.${action}`,
  };
  const names = Object.keys(headers).join(";");
  const lines = Object.entries(headers).map(([name, value]) => `${name}:${value}`);
  const canonical = ["POST", "/", "", ...lines, "", names, sha256(body)].join("\n");
  const signed = ["AWS4-HMAC-SHA256", time, scope.join("/"), sha256(canonical)].join("\n");
  const signature = [...scope, signed]
    .reduce((key, part) => createHmac("sha256", key).update(part).digest(), `AWS4${env.AWS_SECRET_ACCESS_KEY}`)
    .toString("hex");
  const credential = `${env.AWS_ACCESS_KEY_ID}/${scope.join("/")}`;
  headers.authorization = `AWS4-HMAC-SHA256 Credential=${credential}, SignedHeaders=${names}, Signature=${signature}`;
  return (await post(url, headers, body)).text();
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function unnest(body) {
  const outer = parse(body);
  const isEnvelope = outer?.coatcheck != null;
  return !isEnvelope && outer?.Type === "Notification" && typeof outer.Message === "string" ? outer.Message : body;
}

async function resolve(envelope) {
  const { kind, data, digest, size, encoding, fields, schema_hint } = envelope.payload;
  const inline = envelope.coatcheck === "v1" && (kind === "text" || kind === "bytes");
  // The body that was sent was itself an envelope. Take its JSON here, as the service would follow it.
  if (schema_hint?.startsWith("coatcheck.forwarded")) {
    return resolve(JSON.parse(await resolve({ ...envelope, payload: { ...envelope.payload, schema_hint: null } })));
  }
  const bytes = inline && !fields
    ? Buffer.from(data, kind === "text" ? "utf8" : "base64")
    : Buffer.from(await (await coatcheck("/v1/resolve", envelope)).arrayBuffer());
  const assembled = fields || encoding === "payload"; // from parts, which the service has checked
  if (digest && !assembled && (bytes.length !== size || `sha256:${sha256(bytes)}` !== digest)) throw new Error("wrong bytes");
  return bytes;
}

const request = { MaxNumberOfMessages: 10, WaitTimeSeconds: 20, MessageSystemAttributeNames: ["MessageGroupId"] };
const brokenGroups = new Set();
for (const message of JSON.parse(await sqs("ReceiveMessage", request)).Messages ?? []) {
  const group = queue.endsWith(".fifo") ? message.Attributes.MessageGroupId : message.MessageId;
  if (brokenGroups.has(group)) continue;
  try {
    const text = unnest(message.Body);
    const envelope = text.includes('"coatcheck') && parse(text)?.coatcheck != null ? parse(text) : null;
    const bytes = envelope ? await resolve(envelope) : Buffer.from(text);

    console.log(bytes.length, sha256(bytes)); // your work goes here

    await sqs("DeleteMessage", { ReceiptHandle: message.ReceiptHandle });
    if (consumer && envelope?.payload.hold) {
      await coatcheck(`/v1/release?consumer=${encodeURIComponent(consumer)}`, envelope);
    }
  } catch (error) {
    console.error(`${message.MessageId}: ${error.message}`);
    brokenGroups.add(group);
  }
}
