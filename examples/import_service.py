"""A FastAPI service that fetches the URLs that its users give: DEST=imports uvicorn import_service:app

    GET /                           a page with a progress bar and a Cancel button
    PUT /imports/UUID?url=URL       saves the file as DEST/UUID, and answers when it is there
    GET /imports/UUID               how far that has come
    DELETE /imports/UUID            cancels it
    GET /proxy?url=URL              passes the file on as it arrives

Work stops when its client leaves. Only public addresses are reached, and those in NETWORKS. MAX_BYTES limits a file,
and MIN_FREE is the room to leave on the disk.
"""

import asyncio
import os
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from uuid import UUID

import anyio
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import HttpUrl

from cleanstop import Allow, CleanstopError, NotAllowed, Session, SpaceError

DEST = Path(os.environ.get("DEST", "imports"))
NETWORKS = os.environ.get("NETWORKS", "").split()
MAX_BYTES = os.environ.get("MAX_BYTES", "100MB")
MIN_FREE = os.environ.get("MIN_FREE", "auto")

PAGE = """<!doctype html>
<title>Import</title>
<input id="address" type="url" placeholder="https://...">
<button id="start">Import</button> <button id="cancel">Cancel</button>
<progress id="bar" value="0"></progress> <output id="note"></output>
<script>
let job;
async function showProgress() {
  const reply = await fetch(job);
  const {done, total} = await reply.json();
  if (total) bar.value = done / total;
}
start.onclick = async () => {
  job = `imports/${crypto.randomUUID()}`;
  start.disabled = true;
  const timer = setInterval(showProgress, 250);
  try {
    const reply = await fetch(`${job}?url=${encodeURIComponent(address.value)}`, {method: "PUT"});
    const {size, detail} = await reply.json();
    bar.value = reply.ok ? 1 : 0;
    note.value = reply.ok ? `Imported ${size} bytes.` : detail[0].msg ?? detail;
  } finally {
    clearInterval(timer);
    start.disabled = false;
  }
};
cancel.onclick = () => job && fetch(job, {method: "DELETE"});
</script>
"""


@asynccontextmanager
async def lifespan(app):
    async with Session(allow=Allow(networks=NETWORKS)) as session:
        yield {"session": session}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(CleanstopError)
async def explain(request, error):
    if isinstance(error, SpaceError) and error.limit == "max_bytes":  # the user's fault
        return JSONResponse({"detail": f"The file is larger than {MAX_BYTES}."}, 413)
    if isinstance(error, SpaceError):  # ours, and its message names our folders
        return JSONResponse({"detail": "There is no room for the file."}, 507)
    return JSONResponse({"detail": str(error)}, 403 if isinstance(error, NotAllowed) else 502)


@contextmanager
def while_client_stays(receive):
    """A cancel scope. A server does not cancel a handler whose client has gone."""

    async def watch():
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    with anyio.CancelScope() as scope:
        watcher = asyncio.create_task(watch())
        try:
            yield scope
        finally:
            watcher.cancel()


class Job:
    def __init__(self, scope):
        self.cancel = scope.cancel
        self.progress = {"done": 0, "total": None}

    def on_event(self, event):
        self.progress = {"done": event.bytes_done, "total": event.bytes_total}


jobs: dict[UUID, Job] = {}


def running(name):
    if name not in jobs:
        raise HTTPException(404, "No such import is running.")
    return jobs[name]


@app.get("/", response_class=HTMLResponse)
async def page():
    return PAGE


@app.put("/imports/{name}", status_code=201)
async def start(name: UUID, url: HttpUrl, request: Request):
    if name in jobs:
        raise HTTPException(409, "That import is running.")
    with while_client_stays(request.receive) as scope:
        job = jobs[name] = Job(scope)
        try:
            result = await request.state.session.download(
                url, DEST / str(name), max_bytes=MAX_BYTES, min_free=MIN_FREE, on_event=job.on_event
            )
        finally:
            del jobs[name]
        return {"size": result.size, "checksum": result.checksum, "content_type": result.content_type}
    raise HTTPException(409, "The import was cancelled.")


@app.get("/imports/{name}")
async def progress(name: UUID):
    return running(name).progress


@app.delete("/imports/{name}", status_code=204)
async def cancel(name: UUID):
    running(name).cancel()


class Proxied(Response):
    """It holds the stream itself. A server may leave a generator suspended, and so its stream open."""

    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    async def __call__(self, scope, receive, send):
        with while_client_stays(receive):
            async with self.stream as reply:  # a refusal is raised here, while the status is still ours to choose
                # What a stranger's server says must not act on our own site, so few headers pass, and no page is shown.
                kept = {
                    name: reply.headers[name] for name in ("content-type", "content-length") if name in reply.headers
                }
                kept |= {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
                headers = [(name.encode(), value.encode("latin-1")) for name, value in kept.items()]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                with suppress(CleanstopError):  # the server hangs up on an unfinished response, which tells the client
                    async for chunk in reply:
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    await send({"type": "http.response.body"})


@app.get("/proxy")
async def proxy(url: HttpUrl, request: Request):
    return Proxied(request.state.session.stream(url, max_bytes=MAX_BYTES))
