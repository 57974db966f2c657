import shutil
import sys

import httpx
import pytest
from fastapi import FastAPI

pytestmark = pytest.mark.memleak(max_steps=400)


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def serve(memleak, size):
    app, audit = FastAPI(), []

    @app.post("/predict")
    async def predict():
        if size:
            audit.append(bytes(size))  # culprit: handler

    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        async for _ in memleak.steps():
            await client.post("/predict")


@pytest.mark.asyncio
@pytest.mark.parametrize("size", [0, 20_000])
async def test_asyncio(memleak, size):
    await serve(memleak, size)


@pytest.mark.anyio
@pytest.mark.parametrize("size", [0, 20_000])
async def test_anyio(memleak, size):
    await serve(memleak, size)


@pytest.mark.parametrize("size", [0, 20_000])
def test_a_script(memleak, tmp_path, size):
    shutil.copy("serve.py", tmp_path)
    command = [sys.executable, tmp_path / "serve.py", "1000", str(size)]
    assert memleak.run(command, step="serve:handle", cwd=tmp_path).steps == 1000


def test_a_script_that_is_not_there(memleak):
    memleak.run(["absent-command"])
