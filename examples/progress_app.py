"""A page with a progress bar and a Cancel button: MANIFEST=urls.txt DEST=data uvicorn progress_app:app

The fetch lives in the response that reports on it, so it stops when the browser leaves. Whole files stay, and the
next fetch skips them.
"""

import json
import os
from dataclasses import asdict

import anyio
from fastapi import FastAPI, HTTPException
from fastapi.responses import HTMLResponse, StreamingResponse

from cleanstop import CleanstopError, ingesting, read_manifest, run_in_thread

app = FastAPI()
jobs: dict[str, anyio.CancelScope] = {}

PAGE = """<!doctype html>
<title>Fetch</title>
<button id="start">Start</button> <button id="cancel">Cancel</button> <progress id="bar" value="0"></progress>
<output id="note"></output>
<script>
let job, events;
start.onclick = () => {
  events?.close();
  job = Math.random().toString(36).slice(2);
  events = new EventSource(`jobs/${job}`);
  events.onerror = () => events.close();
  events.onmessage = ({data}) => {
    const now = JSON.parse(data);
    bar.value = now.bytes_total ? now.bytes_done / now.bytes_total : now.files_done / (now.files_total || Infinity);
    note.value = now.error ?? `${now.state}: ${now.files_done} files, ${(now.rate / 1e6).toFixed(1)} MB/s`;
    if (now.state !== "running") events.close();
  };
};
cancel.onclick = () => fetch(`jobs/${job}`, {method: "DELETE"});
</script>
"""


class Fetch(StreamingResponse):
    """Server-sent events. It is not a generator, which a server may leave suspended when its client has gone."""

    def __init__(self, job, sources):
        super().__init__((), media_type="text/event-stream")
        self.job, self.sources = job, sources

    async def stream_response(self, send):
        async def tell(state, **more):
            event = json.dumps({"state": state, **asdict(run.progress), **more})
            await send({"type": "http.response.body", "body": f"data: {event}\n\n".encode(), "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async with ingesting(self.sources, os.environ["DEST"]) as run:
                with anyio.CancelScope() as jobs[self.job]:
                    while True:
                        await tell("running")
                        with anyio.move_on_after(0.2):  # this ends the wait, not the run
                            await run.wait()
                            break
            await tell("done" if run.report.ok else "cancelled")
        except (CleanstopError, OSError) as error:
            await tell("failed", error=str(error))
        finally:
            jobs.pop(self.job, None)
        await send({"type": "http.response.body"})


@app.get("/", response_class=HTMLResponse)
async def page():
    return PAGE


@app.get("/jobs/{job}")
async def start(job: str):
    sources = await run_in_thread(read_manifest, os.environ["MANIFEST"])
    if job in jobs:
        raise HTTPException(409, "that job is running")
    return Fetch(job, sources)


@app.delete("/jobs/{job}", status_code=204)
async def cancel(job: str):
    if job not in jobs:
        raise HTTPException(404, "no such job is running")
    jobs[job].cancel()
