import asyncio
from urllib.parse import quote

import aiohttp
import pytest
from yarl import URL

from rankwatch.settings import Settings
from rankwatch.sinks.redis.connection import connect
from rankwatch.sinks.web.server import listening
from tests.sinks.conftest import Installation


class Site(Installation):
    def __init__(self, url, session, client, settings):
        super().__init__(client, settings)
        self.url, self.session = url, session

    async def ask(self, path, job="", method="GET", **options):
        """The response, with its body read. `job` fills `{job}` in the path."""
        url = URL(self.url + path.replace("{job}", quote(job, safe="")), encoded=True)
        response = await self.session.request(method, url, **options)
        await response.read()
        return response

    async def json(self, path, job="", status=200):
        response = await self.ask(path, job)
        assert response.status == status, await response.text()
        return await response.json()


@pytest.fixture
def on_site(redis_server, prefix):
    """Runs `async scenario(site)` against a server on a real Redis."""

    def run(scenario, **overrides):
        usual = {"redis": redis_server.url, "prefix": prefix, "listen": "127.0.0.1:0"}
        settings = Settings(**usual | overrides)

        async def main():
            client = connect(settings)
            async with listening(client, settings) as address, aiohttp.ClientSession() as session:
                await scenario(Site(f"http://{address}", session, client, settings))
            await client.aclose()

        asyncio.run(main())

    return run
