apiVersion: v2
name: kvrouterd
description: Lets LLM engines reuse each other's KV cache
version: 0.1.0
appVersion: "0.1.0"
# Native sidecars are on by default from here.
kubeVersion: ">=1.29.0-0"
