"""A sample of `RouterClient`: asks which engine should serve a prompt. For serving, use `kvrouterd gateway`.

    python examples/gateway.py MODEL "A long document..." --router 127.0.0.1:7400

It suits engines that store under `page_hashes`, as the transformers connector does.
"""

import argparse

from transformers import AutoTokenizer

from kvrouterd_client import RouterClient, page_hashes


def choose(router_address, model, prompt, page_tokens):
    hashes = page_hashes(AutoTokenizer.from_pretrained(model).encode(prompt), page_tokens)
    with RouterClient(router_address) as router:
        return router.route(model, hashes, page_tokens=page_tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--router", default="127.0.0.1:7400")
    parser.add_argument("--page-tokens", type=int, default=16)
    args = parser.parse_args()
    print(choose(args.router, args.model, args.prompt, args.page_tokens))
