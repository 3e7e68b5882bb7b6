// Calls the server's OpenAI API, and gives each failure a reason that a person can read.

const UNREACHABLE = "The server cannot be reached. Check that it is running.";
const BROKEN_OFF = "The connection to the server ended before the answer did.";
const PROXY_STATUSES = [502, 503, 504];

export class ServerError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }

  get needsKey() {
    return this.code === "invalid_api_key";
  }

  /** Whether the same request might succeed with fewer messages. */
  get isTooLong() {
    return this.code === "context_length_exceeded" || this.status === 413;
  }
}

/** The cards of the models that can chat. */
export async function listModels(key) {
  const response = await request("v1/models", key, { cache: "no-store" });
  const body = await response.json().catch(() => null);
  if (!Array.isArray(body?.data)) throw new ServerError("Something other than the server answered. Reload the page.");
  return body.data.filter(card => card.kind === "text");
}

/** The chunks of a streamed chat completion. */
export async function* streamChat(fields, key, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data:")) continue; // The end of an event, or a comment that keeps the stream alive.
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw reportedError(chunk.error, response.status);
    yield chunk;
  }
  throw new ServerError(BROKEN_OFF);
}

async function request(path, key, options) {
  const headers = { "Content-Type": "application/json" };
  // A header is bytes, and the server compares them with its key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError(UNREACHABLE);
  });
  if (!response.ok) throw await errorOf(response, key);
  return response;
}

async function errorOf(response, key) {
  const { status } = response;
  const body = await response.json().catch(() => null);
  if (body?.error?.code === "invalid_api_key") {
    const message = key ? "That API key is wrong. Enter the server's key." : "This server needs its API key.";
    return new ServerError(message, status, body.error.code);
  }
  if (typeof body?.error?.message === "string") return reportedError(body.error, status);
  // The server's own errors are always JSON, so something in between wrote this one.
  const name = `${status} ${response.statusText}`.trim();
  const advice = PROXY_STATUSES.includes(status) ? " Check that the server is running." : "";
  return new ServerError(`A proxy answered in the server's place, with ${name}.${advice}`, status);
}

/** The server's messages begin in lower case, to follow the word "error". */
function reportedError({ message, code }, status) {
  return new ServerError(`The server says: ${message}`, status, code);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => {
      throw new ServerError(BROKEN_OFF);
    });
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
