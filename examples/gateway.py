"""A small OpenAI-style gateway that sends each request to the engine that the router picks.

    python examples/gateway.py MODEL --router http://127.0.0.1:7401 --fallback http://127.0.0.1:8000

Its hashes must be the ones that the engines store under. These are `page_hashes` of the prompt's tokens.
"""

import argparse

from aiohttp import ClientError, ClientSession, ClientTimeout, TCPConnector, web
from transformers import AutoTokenizer

from kvrouterd_client import page_hashes

# With these, a user could make a node connect to any address.
NAMES_A_SOURCE = ("kv_transfer_params", "kv_hints", "custom_params")


def make_app(model, router_url, fallback_url, page_tokens, token="", routed_model=None):
    tokenizer = AutoTokenizer.from_pretrained(model)
    http = web.AppKey("http", ClientSession)

    def tokens_of(body):
        if "messages" in body:
            text = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, tokenize=False)
            return tokenizer.encode(text, add_special_tokens=False)
        return tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]

    async def choose(session, body):
        """Routing is advice: whatever goes wrong with it, some engine still gets the request."""
        try:
            query = {
                "model": routed_model or model,
                "hashes": [each.hex() for each in page_hashes(tokens_of(body), page_tokens)],
            }
            options = {"headers": {"Authorization": f"Bearer {token}"}, "timeout": ClientTimeout(1)}
            async with session.post(f"{router_url}/v1/route", json=query, **options) as reply:
                return (await reply.json())["engine_url"] or fallback_url
        except (ClientError, TimeoutError, KeyError, TypeError, ValueError):
            return fallback_url

    async def forward(request):
        try:
            body = await request.json()
        except ValueError:
            raise web.HTTPBadRequest(text="the body must be JSON") from None
        if not isinstance(body, dict):
            raise web.HTTPBadRequest(text="the body must be a JSON object")
        body = {name: value for name, value in body.items() if name not in NAMES_A_SOURCE}
        session = request.app[http]
        engine_url = await choose(session, body)
        headers = {name: request.headers[name] for name in ("Authorization",) if name in request.headers}
        for url in dict.fromkeys([engine_url, fallback_url]):
            try:
                reply = await session.post(url + request.path, json=body, headers=headers)
                break
            except ClientError as error:
                failure = f"engine {url}: {error}"
        else:
            raise web.HTTPBadGateway(text=failure)
        async with reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    async def with_session(app):
        # The default of 100 connections would hold back the 101st stream, and the routing call before it.
        async with ClientSession(timeout=ClientTimeout(None), connector=TCPConnector(limit=0)) as app[http]:
            yield

    app = web.Application(client_max_size=64 << 20)
    app.cleanup_ctx.append(with_session)
    app.add_routes([web.post("/v1/completions", forward), web.post("/v1/chat/completions", forward)])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--router", default="http://127.0.0.1:7401")
    parser.add_argument("--fallback", required=True, help="the engine to use when the router has no answer")
    parser.add_argument("--page-tokens", type=int, default=16)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--token-file", type=argparse.FileType(), help="the fleet's, if the router needs it")
    parser.add_argument("--routed-model", help="as the engines register it, if that is not MODEL")
    args = parser.parse_args()
    token = args.token_file.readline().strip() if args.token_file else ""
    web.run_app(
        make_app(args.model, args.router, args.fallback, args.page_tokens, token, args.routed_model),
        host="127.0.0.1",
        port=args.port,
    )
