"""``trt-quant serve``."""

from __future__ import annotations

import gc
import ipaddress
import socket
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import trt_quant
from trt_quant.cli import options
from trt_quant.common.installed import require_packages
from trt_quant.common.quiet import quiet
from trt_quant.errors import TrtQuantError


def serve(
    file: options.File,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    simulate: Annotated[bool, Option("--simulate", help="Answer with the CPU simulator, for tests.")] = False,
    api_key: Annotated[
        str | None, Option(envvar="TRT_QUANT_API_KEY", metavar="KEY", help="Require this bearer token.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The model's name in answers. The default is the file's.")
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="How many requests may wait. More are refused.")] = 256,
    max_request_bytes: Annotated[
        int | None, Option(min=1024, help="The largest request: 1 MiB, or 20 for a model that takes images.")
    ] = None,
    check_plan: Annotated[bool, Option(help="Compare the plan with the simulator at start-up.")] = True,
) -> None:
    """Serve a language model or an embedding model, with OpenAI's routes."""
    require_packages("fastapi", "uvicorn", "prometheus_client", task="serving", extra="serve")
    require_packages("transformers")
    if api_key is not None and not api_key.strip():
        raise TrtQuantError(
            "the API key is empty", where="--api-key", remedy="Give one, or leave the flag out."
        )
    # Bound first, so that a taken port shows before a long start-up. It listens only once the model is ready.
    with _bind(host, port) as listener:
        with quiet():
            import uvicorn

            from trt_quant.serving.openai.app import ServerSettings, make_app

        settings = ServerSettings(
            name or Path(file).stem, simulate, api_key, max_queue, max_request_bytes, check_plan
        )
        app = make_app(trt_quant.load(file), settings)
        listener.listen(socket.SOMAXCONN)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            print("Anyone who can reach this address can use the model. Give --api-key.", file=sys.stderr)
        shown = f"[{address}]" if ":" in address else address
        print(f"Serving {settings.name} at http://{shown}:{port}/v1", flush=True)

        class Server(uvicorn.Server):
            async def on_tick(self, counter: int) -> bool:
                return await super().on_tick(counter) or app.state.health.has_failed

        # A large body has so many objects that it would start collections, for which every stream waits.
        gc.freeze()
        gc.set_threshold(10_000)
        Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10)).run([listener])
    if app.state.health.has_failed:
        raise TrtQuantError(
            "the model can run no more in this process",
            where=file,
            remedy="Start the server again. If the error above comes back, run `trt-quant doctor --full`.",
        )


def _bind(host: str, port: int) -> socket.socket:
    try:
        # With no protocol, asyncio leaves Nagle's algorithm on, which holds an answer back for 40 ms.
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        try:
            # On Windows this option would let two servers share a port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        raise TrtQuantError(
            f"it can't listen there ({getattr(error, 'strerror', error)})",
            where=f"{host}:{port}",
            remedy="Give another --port or --host.",
        ) from error
    return listener
